//! The ranks. Each indexes its share of the documents, and together they merge their best hits.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rankwire::prelude::*;
use rankwire::{Actor, Rank, Result, Service};
use serde::{Deserialize, Serialize};

pub const MAX_HIT_COUNT: usize = 10;

pub type SearchService = Service<Request, Vec<Hit>>;

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    Search(Arc<str>),
    /// Stands for a bug.
    Panic,
}

/// A document, and how often the query's words occur in it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hit {
    pub document: usize,
    pub score: usize,
}

pub fn split_words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

/// Keeps the best hits, and of equal ones the earliest documents.
pub fn select_best(mut hits: Vec<Hit>) -> Vec<Hit> {
    hits.sort_unstable_by_key(|hit| (Reverse(hit.score), hit.document));
    hits.truncate(MAX_HIT_COUNT);
    hits
}

struct Shard {
    /// For each word, a document for each of its occurrences.
    postings: HashMap<String, Vec<usize>>,
}

impl Shard {
    fn build(documents: &[String], rank: Rank, size: usize) -> Shard {
        let mut postings = HashMap::<_, Vec<_>>::new();
        for (document, text) in documents.iter().enumerate().skip(rank).step_by(size) {
            split_words(text).for_each(|word| postings.entry(word).or_default().push(document));
        }
        Shard { postings }
    }

    fn search(&self, query: &str) -> Vec<Hit> {
        let mut scores = HashMap::<_, usize>::new();
        for &document in split_words(query).filter_map(|word| self.postings.get(&word)).flatten() {
            *scores.entry(document).or_default() += 1;
        }
        select_best(scores.into_iter().map(|(document, score)| Hit { document, score }).collect())
    }
}

impl Actor for Shard {
    type Request = Request;
    type Reply = Vec<Hit>;

    async fn request(&mut self, comm: &Comm, request: Request) -> Result<Vec<Hit>> {
        let Request::Search(query) = request else { panic!("this rank was told to panic") };
        let merge = |left: Vec<Hit>, right| select_best(left.into_iter().chain(right).collect());
        Ok(comm.reduce_value(self.search(&query), merge, 0).await?.unwrap_or_default())
    }
}

pub fn start_shards(world: World, documents: Arc<[String]>) -> Result<SearchService> {
    // Only threads can be restarted.
    let restart_count = if world.local_ranks().len() == world.size() { 100 } else { 0 };
    let builder = world.service().distributed().restart(restart_count, Duration::from_secs(10)).metrics("search");
    builder.start_actors(move |comm| {
        let documents = documents.clone();
        async move { Ok(Shard::build(&documents, comm.rank(), comm.size())) }
    })
}
