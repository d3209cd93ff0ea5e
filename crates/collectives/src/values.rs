//! Collectives on serde values, whose encoded lengths only their senders know.

use rankwire_core::{EncodedValue, Exchange, Rank, Step, decode_value};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::needs_receipt;
use crate::flow::await_token;
use crate::tree::Tree;

async fn send_value<V: Serialize>(exchange: &Exchange<'_>, value: V, to: Rank) -> Step {
    let len = {
        let bytes = EncodedValue::new(&value)?;
        exchange.send(&bytes, to).map(|()| bytes.len())?
    };
    if needs_receipt::<u8>(exchange, len, 1) { await_token(exchange, to).await } else { Ok(()) }
}

async fn recv_value<V: DeserializeOwned>(exchange: &Exchange<'_>, from: Rank) -> Step<V> {
    let bytes = exchange.recv_buffer::<u8>(from).await?;
    if needs_receipt::<u8>(exchange, bytes.len(), 1) {
        exchange.send_signature(from)?;
    }
    Ok(decode_value(&bytes, from, None)?)
}

/// Merges along the [`Tree`], so that the order of the merges does not depend on `root`.
pub(crate) async fn reduce<V: Serialize + DeserializeOwned>(
    exchange: &Exchange<'_>,
    mut value: V,
    mut merge: impl FnMut(V, V) -> V,
    root: Rank,
) -> Step<Option<V>> {
    let (tree, rank) = (Tree::new(exchange.comm().size()), exchange.comm().rank());
    for child in tree.children(rank, tree.leaves) {
        value = merge(value, recv_value(exchange, child).await?);
    }
    if rank == 0 && root == 0 {
        return Ok(Some(value));
    }
    send_value(exchange, value, tree.parent(rank).unwrap_or(root)).await?;
    if rank == root { recv_value(exchange, 0).await.map(Some) } else { Ok(None) }
}

pub(crate) async fn gather<V: Serialize + DeserializeOwned>(
    exchange: &Exchange<'_>,
    value: V,
    root: Rank,
) -> Step<Vec<V>> {
    if exchange.comm().rank() != root {
        return send_value(exchange, value, root).await.map(|()| Vec::new());
    }
    let mut values = Vec::with_capacity(exchange.comm().size());
    for from in (0..exchange.comm().size()).filter(|&from| from != root) {
        values.push(recv_value(exchange, from).await?);
    }
    values.insert(root, value);
    Ok(values)
}
