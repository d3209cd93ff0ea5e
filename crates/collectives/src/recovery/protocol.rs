//! The survivors' agreement: one round of Paxos, led by the lowest rank that is not gone.
//!
//! A rank joins a leader only when it has given up every lower one for good, so a join is a promise and the leader's
//! rank is its ballot. The leader hears from everyone that it can reach, proposes the latest verdict that any of them
//! has accepted or else a fresh one, and commits when all have accepted. Both steps need a
//! [quorum](Verdict::leaves_quorum). Each leader costs about nine messages a member.
//!
//! A rank that has its answer keeps giving it to latecomers, until the leader says that there can be none.

use rankwire_core::{ANY_SOURCE, CauseKind, Comm, Error, Group, Rank, Result, Tag};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::verdict::Verdict;

const TALK: Tag = Tag::new(0, 0);
/// Never sent. A probe for it tells how a rank has ended.
const SILENCE: Tag = Tag::new(0, 1);
/// One leader without a quorum may just have bad links. Trying them all would take a minority n² messages.
const LEADERS_WITHOUT_QUORUM: usize = 3;

#[derive(Serialize, Deserialize)]
enum Message {
    /// A leader asks for a `Join`.
    Call,
    /// The failures that the sender knows, and the verdict that it last accepted, with its ballot.
    Join {
        known: Verdict,
        accepted: Option<(Rank, Verdict)>,
    },
    Propose(Verdict),
    Accept,
    Commit(Verdict),
    /// The answer to `Commit`.
    Heard,
    /// Every survivor has the verdict.
    Release,
    /// The sender has given up, and will lead or follow no more.
    Quit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Up,
    Finished,
    Dead,
    Lost,
}

fn standing_of(kind: CauseKind) -> Standing {
    match kind {
        CauseKind::Panicked | CauseKind::Errored | CauseKind::Killed => Standing::Dead,
        _ => Standing::Lost,
    }
}

pub(super) struct Member {
    old: Comm,
    line: Comm,
    accepted: Option<(Rank, Verdict)>,
    quitters: FxHashSet<Rank>,
    /// Some verdict may count on this rank.
    counted_on: bool,
    led: bool,
}

impl Member {
    pub fn new(old: Comm, line: Comm) -> Member {
        Member { old, line, accepted: None, quitters: FxHashSet::default(), counted_on: false, led: false }
    }

    /// Returns `None` if there is no quorum.
    pub async fn agree(&mut self) -> Result<Option<Verdict>> {
        self.old.interrupt(self.line.rank())?;
        for leader in 0..self.line.rank() {
            if self.standing(leader)? == Standing::Up
                && let Some(verdict) = self.follow(leader).await?
            {
                return Ok(Some(verdict));
            }
            if self.quitters.len() == LEADERS_WITHOUT_QUORUM {
                return Ok(None);
            }
        }
        self.led = true;
        let verdict = self.lead().await?;
        self.tell_followers(&verdict.clone().map_or(Message::Quit, Message::Commit)).await?;
        Ok(verdict)
    }

    /// Returns `None` if the leader goes or quits.
    async fn follow(&mut self, leader: Rank) -> Result<Option<Verdict>> {
        let mut known = Verdict::default();
        for (rank, cause) in self.line.failures() {
            if standing_of(cause.kind) == Standing::Dead { &mut known.dead } else { &mut known.lost }.push(rank);
        }
        self.old.interrupt(leader)?;
        self.send(leader, &Message::Join { known, accepted: self.accepted.clone() }).await?;
        while let Some(message) = self.next(leader).await? {
            match message {
                Message::Propose(verdict) => {
                    (self.accepted, self.counted_on) = (Some((leader, verdict)), true);
                    self.send(leader, &Message::Accept).await?;
                }
                Message::Commit(verdict) => return self.send(leader, &Message::Heard).await.map(|()| Some(verdict)),
                _ => {}
            }
        }
        self.counted_on |= !self.quitters.contains(&leader);
        Ok(None)
    }

    async fn lead(&mut self) -> Result<Option<Verdict>> {
        let size = self.line.size();
        self.followers().try_for_each(|rank| self.old.interrupt(rank))?;
        self.tell_followers(&Message::Call).await?;
        let (mut latest, mut dead, mut suspicions) = (self.accepted.clone(), vec![false; size], Vec::new());
        for rank in self.followers() {
            match self.next(rank).await? {
                Some(Message::Commit(verdict)) => return Ok(Some(verdict)),
                Some(Message::Join { known, accepted }) => {
                    latest = latest.into_iter().chain(accepted).max_by_key(|(ballot, _)| *ballot);
                    known.dead.into_iter().for_each(|rank| dead[rank] = true);
                    suspicions.push((rank, known.lost));
                }
                _ => {}
            }
        }
        // A rank that has joined since died must not be among the survivors of one that saw it die.
        for rank in (0..size).filter(|&rank| dead[rank]) {
            self.await_end(rank).await?;
        }
        let mut verdict = self.census()?;
        if !verdict.leaves_quorum(size) {
            return Ok(None);
        }
        let broken = suspicions.iter().flat_map(|(rank, lost)| lost.iter().map(|&other| (*rank, other)));
        verdict.resolve(size, broken);
        let verdict = latest.map_or(verdict, |(_, earlier)| earlier);
        if !verdict.leaves_quorum(size) {
            return Ok(None);
        }
        self.counted_on = true;
        self.tell_followers(&Message::Propose(verdict.clone())).await?;
        for rank in self.followers() {
            while self.next(rank).await?.is_some_and(|message| !matches!(message, Message::Accept)) {}
        }
        Ok(self.census()?.leaves_quorum(size).then_some(verdict))
    }

    /// Makes the verdict final on this rank, and returns the survivors.
    pub async fn carry_out(&self, verdict: Option<&Verdict>) -> Result<Group> {
        let (rank, size) = (self.line.rank(), self.line.size());
        let excluded = |reason: String| Err(Error::Excluded { reason: reason.into() });
        let Some(verdict) = verdict else {
            // Or the survivors could wait for this rank on a communicator that it will never have.
            (0..size).filter(|&other| self.counted_on && other != rank).try_for_each(|other| self.line.sever(other))?;
            return excluded(format!("it is not among a majority of the {size} ranks that can reach each other"));
        };
        if verdict.lost.contains(&rank) {
            return excluded("another rank could not reach it, so the others went on without it".into());
        }
        verdict.lost.iter().try_for_each(|&rank| self.line.sever(rank))?;
        // The transport's own notice comes after the rank's last messages, which may be for other communicators.
        for &rank in &verdict.dead {
            self.await_end(rank).await?;
        }
        let survivors = verdict.survivors(self.line.group())?;
        self.line.acknowledge_all_but(&survivors);
        Ok(survivors)
    }

    /// Answers the ranks that are still at it.
    pub async fn serve(mut self, verdict: Option<Verdict>) -> Result<()> {
        if let Some(verdict) = verdict.as_ref().filter(|_| self.led)
            && self.release(verdict).await?
        {
            return Ok(());
        }
        let answer = verdict.map_or(Message::Quit, Message::Commit);
        loop {
            let (message, status) = self.line.recv_value(ANY_SOURCE, TALK).await?;
            let from = status.source.rank().unwrap_or_default();
            match (message, &answer) {
                (Some(Message::Release), _) => return Ok(()),
                (Some(Message::Commit(_)), Message::Commit(_)) => self.send(from, &Message::Heard).await?,
                (Some(Message::Call | Message::Join { .. }), _) => self.send(from, &answer).await?,
                _ => {}
            }
        }
    }

    /// Releases the survivors, if each has heard the verdict or certainly ended.
    async fn release(&mut self, verdict: &Verdict) -> Result<bool> {
        let (present, leader) = (verdict.roll(self.line.size()), self.line.rank());
        let survivors = (0..present.len()).filter(|&rank| present[rank] && rank != leader);
        for rank in survivors.clone() {
            while self.next(rank).await?.is_some_and(|message| !matches!(message, Message::Heard)) {}
            if self.standing(rank)? == Standing::Lost {
                return Ok(false);
            }
        }
        for rank in survivors {
            self.send(rank, &Message::Release).await?;
        }
        Ok(true)
    }

    fn followers(&self) -> std::ops::Range<Rank> {
        self.line.rank() + 1..self.line.size()
    }

    async fn tell_followers(&self, message: &Message) -> Result<()> {
        for rank in self.followers() {
            if self.standing(rank)? == Standing::Up {
                self.send(rank, message).await?;
            }
        }
        Ok(())
    }

    /// A message to a rank that is gone is dropped.
    async fn send(&self, to: Rank, message: &Message) -> Result<()> {
        self.line.send_value(message, to, TALK).await.or_else(|error| self.judge(to, error).map(drop))
    }

    /// The next message from `from`, or `None` if it is gone or has quit.
    async fn next(&mut self, from: Rank) -> Result<Option<Message>> {
        if self.quitters.contains(&from) {
            return Ok(None);
        }
        match self.line.recv_value(from, TALK).await {
            Ok((Some(Message::Quit), _)) => _ = self.quitters.insert(from),
            Ok((message, _)) => return Ok(message),
            Err(error) => _ = self.judge(from, error)?,
        }
        Ok(None)
    }

    async fn await_end(&self, rank: Rank) -> Result<()> {
        self.line.probe(rank, SILENCE).await.map(drop).or_else(|error| self.judge(rank, error).map(drop))
    }

    /// Who is gone, as far as this rank knows.
    fn census(&self) -> Result<Verdict> {
        let mut verdict = Verdict::default();
        for rank in 0..self.line.size() {
            match self.standing(rank)? {
                Standing::Up => {}
                Standing::Finished => verdict.finished.push(rank),
                Standing::Dead => verdict.dead.push(rank),
                Standing::Lost => verdict.lost.push(rank),
            }
        }
        Ok(verdict)
    }

    fn standing(&self, rank: Rank) -> Result<Standing> {
        match self.quitters.contains(&rank) {
            true => Ok(Standing::Lost),
            false => {
                self.line.try_probe(rank, SILENCE).map_or_else(|error| self.judge(rank, error), |_| Ok(Standing::Up))
            }
        }
    }

    /// What an error from talking to `rank` says about it.
    fn judge(&self, rank: Rank, error: Error) -> Result<Standing> {
        match error {
            Error::RankFinished { .. } => Ok(Standing::Finished),
            Error::RankFailed { cause, .. } => {
                // It does not know that it is being ignored, and could be waiting for this rank.
                if cause.kind == CauseKind::Corrupt {
                    self.line.sever(rank)?;
                }
                Ok(standing_of(cause.kind))
            }
            error => Err(error),
        }
    }
}
