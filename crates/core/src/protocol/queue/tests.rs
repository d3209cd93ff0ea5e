//! The queue against a model that searches a vector from the front.

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;

fn random_key(random: &mut SmallRng, wildcards: bool) -> Key {
    let mut part = || if wildcards && random.random_bool(0.3) { ANY } else { random.random_range(0..3) };
    let (source, tag) = (part(), part());
    Key { context: random.random_range(0..2), generation: 0, class: Class::USER, source, tag }
}

fn check_against_model(holds_receives: bool) {
    for seed in 0..200 {
        let random = &mut SmallRng::seed_from_u64(seed);
        let mut queue = Queue::default();
        let mut model: Vec<(Id, Key, bool)> = Vec::new();
        for step in 0..500 {
            let pick = random.random_range(0..model.len().max(1));
            match random.random_range(0..10) {
                0..4 => {
                    let key = random_key(random, holds_receives);
                    let (id, ()) = queue.hold(key);
                    queue.enqueue(id);
                    model.push((id, key, true));
                }
                4..8 => {
                    let key = random_key(random, !holds_receives);
                    let matches = |entry: &Key| {
                        let (pattern, address) = if holds_receives { (entry, &key) } else { (&key, entry) };
                        pattern.context == address.context
                            && [ANY, address.source].contains(&pattern.source)
                            && [ANY, address.tag].contains(&pattern.tag)
                    };
                    let expected = model.iter_mut().find(|(_, entry, queued)| *queued && matches(entry));
                    let found = if holds_receives { queue.first_matching(&key) } else { queue.first_matched_by(&key) };
                    assert_eq!(found, expected.as_ref().map(|entry| entry.0), "seed {seed}, step {step}");
                    if let Some((id, _, queued)) = expected {
                        queue.dequeue(*id);
                        *queued = false;
                    }
                }
                _ if model.is_empty() => {}
                8 => _ = queue.remove(model.remove(pick).0),
                _ if !model[pick].2 => {
                    queue.enqueue(model[pick].0);
                    model[pick].2 = true;
                }
                _ => {}
            }
        }
    }
}

#[test]
fn a_receive_finds_the_oldest_matching_message() {
    check_against_model(false);
}

#[test]
fn a_message_finds_the_oldest_matching_receive() {
    check_against_model(true);
}
