//! Carries out an epoch's accesses. Each pair's messages go in stages: the request, the reply to short gets, bulk
//! gets, bulk puts, bulk accumulates.

use std::borrow::Cow;

use bytemuck::{cast_slice, cast_slice_mut};
use rankwire_core::{Buffer, Element, Exchange, Rank, Step};
use smallvec::SmallVec;

use super::accumulate::Accumulator;
use super::plan::{Access, Accesses, Plan, Plans, Verb, is_bulk, take_access};
use super::relay::Relay;
use super::undo::UndoLog;
use super::{Epoch, direct_access};
use crate::{agree, flow};

/// Up to this many ranks, it is quicker for each to send every other a request than to find out who has one.
const FEW: usize = 4;

pub(super) async fn fence<T: Element>(exchange: &Exchange<'_>, epoch: Epoch<'_, T>) -> Step {
    let Epoch { elements, accumulator, mut plans, .. } = epoch;
    let mut requests = SmallVec::new();
    swap_requests(exchange, &mut plans, &mut requests).await?;
    let mut accesses = SmallVec::<_, 2>::new();
    for (origin, request) in &requests {
        let mut rest = &**request;
        while !rest.is_empty() {
            accesses.push((*origin, take_access::<T>(&mut rest, elements.len())?));
        }
    }
    get_short(exchange, elements, &accesses, &mut plans).await?;
    let accumulator = accumulator.as_deref();
    if accesses.iter().any(|(_, access)| access.is_bulk) || plans.values().any(Plan::has_bulk) {
        return Box::pin(with_bulk(exchange, elements, accesses, plans, accumulator)).await;
    }
    for (_, access) in accesses.iter().filter(|(_, access)| access.verb == Verb::Put) {
        flow::copy(cast_slice_mut(&mut elements[access.range.clone()]), access.data);
    }
    if let Some(accumulator) = accumulator {
        let short = accesses.iter().filter(|(_, access)| access.verb == Verb::Accumulate);
        accumulate(accumulator, elements, &short.map(|(_, access)| access.operand::<T>()).collect::<SmallVec<_, 2>>());
    }
    Ok(())
}

fn accumulate<T: Element>(accumulator: &dyn Accumulator<T>, elements: &mut [T], operands: &[(usize, Buffer)]) {
    let operands: SmallVec<_, 4> = operands.iter().map(|(at, data)| (*at, cast_slice(data))).collect();
    accumulator.accumulate(elements, &operands);
}

/// The stages after the short gets, if this rank has a part in any bulk access.
async fn with_bulk<T: Element>(
    exchange: &Exchange<'_>,
    elements: &mut Vec<T>,
    mut accesses: SmallVec<(Rank, Access<'_>), 2>,
    mut plans: Plans<'_, T>,
    accumulator: Option<&dyn Accumulator<T>>,
) -> Step {
    let log = UndoLog::new(elements, &accesses);
    let elements = &mut *log.elements;
    for verb in [Verb::Get, Verb::Put, Verb::Accumulate] {
        let accumulator = accumulator.filter(|_| verb == Verb::Accumulate);
        if direct_access::is_due(exchange, verb, &accesses, &plans)
            && direct_access::settle(exchange, verb, elements, &accesses, &mut plans, accumulator).await?
        {
            accesses.retain(|(_, access)| !(access.verb == verb && access.is_bulk));
        }
        match (verb, accumulator) {
            (Verb::Get, _) => get_bulk(exchange, elements, &accesses, &mut plans).await?,
            (Verb::Put, _) => put(exchange, elements, &accesses, &mut plans).await?,
            (Verb::Accumulate, None) => {}
            (Verb::Accumulate, Some(accumulator)) => {
                accumulate_bulk(exchange, elements, &accesses, &plans, accumulator).await?
            }
        }
    }
    log.commit();
    Ok(())
}

/// Sends this rank's requests, and adds those for it to `requests`, in the order of their origins.
async fn swap_requests<T: Element>(
    exchange: &Exchange<'_>,
    plans: &mut Plans<'_, T>,
    requests: &mut SmallVec<(Rank, Buffer), 2>,
) -> Step {
    let (rank, size) = (exchange.comm().rank(), exchange.comm().size());
    let everyone = if size <= FEW { 0..size } else { 0..0 };
    let mut origins = Vec::new();
    if size > FEW {
        origins = Box::pin(find_origins(exchange, plans.keys().copied().collect())).await?;
    }
    for target in everyone.clone().chain(plans.keys().copied().filter(|_| size > FEW)).filter(|&target| target != rank)
    {
        exchange.send(plans.get(&target).map_or(&[][..], |plan| &plan.request), target)?;
    }
    for origin in everyone.chain(origins) {
        if origin != rank {
            requests.push((origin, exchange.recv_buffer::<u8>(origin).await?));
        } else if let Some(plan) = plans.get_mut(&rank) {
            requests.push((origin, Buffer::from_vec(std::mem::take(&mut plan.request))));
        }
    }
    Ok(())
}

/// The ranks that have this one among their targets, in ascending order.
async fn find_origins(exchange: &Exchange<'_>, targets: Vec<Rank>) -> Step<Vec<Rank>> {
    let edges = targets.into_iter().map(|target| [target as u32, exchange.comm().rank() as u32]).collect();
    let mut edges = agree::collect(exchange, edges).await?;
    edges.iter_mut().for_each(|edges| edges.sort_unstable());
    let from = |edges: &mut Vec<[u32; 2]>, first| edges.split_off(edges.partition_point(|it| (it[0] as Rank) < first));
    Ok(agree::spread(exchange, edges, from).await?.into_iter().map(|[_, origin]| origin as Rank).collect())
}

async fn get_short<T: Element>(
    exchange: &Exchange<'_>,
    elements: &[T],
    accesses: &Accesses<'_>,
    plans: &mut Plans<'_, T>,
) -> Step {
    for from_one in accesses.chunk_by(|one, next| one.0 == next.0) {
        let mut reply = SmallVec::<T, 8>::new();
        for (_, access) in from_one.iter().filter(|(_, access)| access.verb == Verb::Get && !access.is_bulk) {
            reply.extend(&elements[access.range.clone()]);
        }
        if !reply.is_empty() {
            exchange.send(&reply, from_one[0].0)?;
        }
    }
    for (&target, plan) in plans.iter_mut() {
        let count = plan.gets.iter().map(|buffer| buffer.len()).filter(|&len| !is_bulk::<T>(len)).sum();
        if count > 0 {
            let mut reply = smallvec::from_elem::<T, 8>(T::zeroed(), count);
            exchange.recv(&mut reply, target).await?;
            let mut rest = &reply[..];
            for buffer in plan.gets.extract_if(.., |buffer| !is_bulk::<T>(buffer.len())) {
                buffer.copy_from_slice(&rest[..buffer.len()]);
                rest = &rest[buffer.len()..];
            }
        }
    }
    Ok(())
}

async fn get_bulk<T: Element>(
    exchange: &Exchange<'_>,
    elements: &[T],
    accesses: &Accesses<'_>,
    plans: &mut Plans<'_, T>,
) -> Step {
    let mut relay = Relay::new(exchange);
    for (origin, access) in accesses {
        if access.verb == Verb::Get && access.is_bulk {
            relay.send(&elements[access.range.clone()], *origin)?;
        }
    }
    for (&target, plan) in plans {
        for buffer in &mut plan.gets {
            relay.recv(buffer, target).await?;
        }
    }
    relay.flush()
}

/// Sends the data of the bulk puts. Vectors are given away.
fn send_puts<'r, T: Element>(exchange: &'r Exchange<'_>, plans: &'r mut Plans<'_, T>) -> Step<Relay<'r, T>> {
    let mut relay = Relay::new(exchange);
    for (&target, plan) in plans {
        for (_, data) in plan.bulk.iter_mut().filter(|(verb, _)| *verb == Verb::Put) {
            match std::mem::take(data) {
                Cow::Borrowed(data) => relay.send(data, target)?,
                Cow::Owned(data) => {
                    relay.flush().and_then(|()| exchange.send_buffer::<T>(Buffer::from_vec(data), target))?
                }
            }
        }
    }
    Ok(relay)
}

async fn put<T: Element>(
    exchange: &Exchange<'_>,
    elements: &mut [T],
    accesses: &Accesses<'_>,
    plans: &mut Plans<'_, T>,
) -> Step {
    let mut relay = send_puts(exchange, plans)?;
    for (origin, Access { verb, range, is_bulk, data }) in accesses {
        match (verb, &mut elements[range.clone()]) {
            (Verb::Put, place) if *is_bulk => relay.recv(place, *origin).await?,
            (Verb::Put, place) => cast_slice_mut(place).copy_from_slice(data),
            _ => {}
        }
    }
    relay.flush()
}

/// Applies the accumulates. Bulk ones come in pieces, which are combined straight from the transport's memory.
async fn accumulate_bulk<T: Element>(
    exchange: &Exchange<'_>,
    elements: &mut [T],
    accesses: &Accesses<'_>,
    plans: &Plans<'_, T>,
    accumulator: &dyn Accumulator<T>,
) -> Step {
    let mut give = Vec::new();
    for (&target, plan) in plans {
        for (_, data) in plan.bulk.iter().filter(|(verb, _)| *verb == Verb::Accumulate) {
            give.extend(flow::split_segments::<T>(0..data.len()).map(|piece| (&data[piece.range], target)));
        }
    }
    // With one target and one origin, ranks that hold pieces back form chains or rings, which cannot deadlock.
    let is_link = give.iter().all(|piece| piece.1 == give[0].1)
        && direct_access::origins(Verb::Accumulate, accesses).count() == 1;
    let (mut give, mut held) = (give.into_iter(), Vec::new());
    let mut send = |count| give.by_ref().take(count).try_for_each(|(piece, target)| exchange.send(piece, target));
    send(if is_link { flow::get_window(exchange.comm()) } else { usize::MAX })?;
    for (origin, access) in accesses.iter().filter(|(_, access)| access.verb == Verb::Accumulate) {
        if !access.is_bulk {
            held.push(access.operand::<T>());
            continue;
        }
        for flow::Segment { range, .. } in flow::split_segments::<T>(access.range.clone()) {
            let piece = flow::receive_buffer::<T>(exchange, range.len(), *origin).await?;
            if accumulator.rounds() {
                // The transport's memory must not be kept for long.
                held.push((range.start, Buffer::from_vec(piece.into_vec::<T>())));
            } else {
                held.push((range.start, piece));
                accumulate(accumulator, elements, &held);
                held.clear();
            }
            send(1)?;
        }
    }
    send(usize::MAX)?;
    accumulate(accumulator, elements, &held);
    Ok(())
}
