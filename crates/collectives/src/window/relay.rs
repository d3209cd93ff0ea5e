//! A round of sends and then receives, in which long messages stream both ways.

use rankwire_core::{Element, Exchange, Rank, Step};

/// Holds back the last send until the first receive, which can then consume while it sends. Holding back more could
/// deadlock.
pub(crate) struct Relay<'a, T> {
    exchange: &'a Exchange<'a>,
    held: Option<(&'a [T], Rank)>,
}

impl<'a, T: Element> Relay<'a, T> {
    pub fn new(exchange: &'a Exchange<'a>) -> Self {
        Relay { exchange, held: None }
    }

    pub fn send(&mut self, data: &'a [T], to: Rank) -> Step {
        self.flush()?;
        self.held = Some((data, to));
        Ok(())
    }

    pub async fn recv(&mut self, buffer: &mut [T], from: Rank) -> Step {
        match self.held.take() {
            Some((data, to)) => self.exchange.sendrecv(data, to, buffer, from)?.await,
            None => self.exchange.recv(buffer, from).await,
        }
    }

    /// Must come before any other wait, and at the end.
    pub fn flush(&mut self) -> Step {
        self.held.take().map_or(Ok(()), |(data, to)| self.exchange.send(data, to))
    }
}
