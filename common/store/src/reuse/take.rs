//! Finds items' answers in a run's cache.

use fanfold_common::reuse::{Found, Reused, Taken, Wanted};
use fanfold_common::run::Spec;
use fanfold_common::to_json;
use indexmap::IndexMap;

use super::{Answer, Part, Pool};
use crate::{Result, RunReader};

/// A pool, and the items that have yet to get an answer from it.
struct Search {
    pool: Pool,
    items: Vec<usize>,
    /// The part to read next.
    part: u32,
    later: std::ops::Range<u32>,
}

/// Looks among the answers of each item's source at `rank`, for the items that have none yet.
pub async fn take_answers(
    store: &dyn RunReader,
    Spec { key: run, format, .. }: &Spec,
    wanted: &[Wanted],
    rank: usize,
    taken: &mut Taken,
) -> Result<()> {
    for is_own_pool in [true, false] {
        let mut by_pool = IndexMap::<Pool, Vec<usize>>::new();
        for (at, item) in wanted.iter().enumerate().filter(|(at, _)| matches!(taken.found[*at], Found::Nothing)) {
            let Some(source) = item.sources.get(rank) else { continue };
            let key = item.attempt.reuse_key(source.version.as_deref());
            let row = item.path.split_row().0.filter(|_| is_own_pool);
            if row.is_some() == is_own_pool {
                by_pool.entry(Pool { key, row }).or_default().push(at);
            }
        }
        let mut searches =
            Vec::from_iter(by_pool.into_iter().map(|(pool, items)| Search { pool, items, part: 0, later: 0..0 }));
        while !searches.is_empty() {
            let addresses = Vec::from_iter(searches.iter().map(|search| search.pool.address(search.part)));
            let entries = store.cached(*run, &addresses).await?;
            for ((search, address), entry) in std::mem::take(&mut searches).into_iter().zip(addresses).zip(entries) {
                let Some(entry) = entry else { continue };
                searches.extend(search.take_from(Part::read(*format, address, entry)?, wanted, rank, taken));
            }
        }
    }
    Ok(())
}

impl Search {
    /// Returns itself if it must go on to the next part.
    fn take_from(mut self, part: Part, wanted: &[Wanted], rank: usize, taken: &mut Taken) -> Option<Self> {
        let mut answers = part.answers;
        let source = &wanted[self.items[0]].sources[rank];
        answers.retain(|answer| source.choice_for(answer.fingerprint).is_some());
        // Each item first gets the answer from its own place, and only then do the others share out the rest.
        for needs_own_place in [true, false] {
            self.items.retain(|&item| {
                let place = wanted[item].path.split_row().1;
                let found = answers.iter().position(|answer| !needs_own_place || answer.place == place);
                if let Some(Answer { result, fingerprint, id, .. }) = found.map(|at| answers.remove(at)) {
                    let choice = wanted[item].sources[rank].choice_for(fingerprint).unwrap_or(0);
                    taken.found[item] = Found::Answer(Reused { result, choice, fingerprint, id, fits_in_tokens: None });
                }
                found.is_none()
            });
        }
        match self.part {
            0 => self.later = part.later,
            part => taken.cache.push((self.pool.address(part), None)),
        }
        if !self.items.is_empty()
            && let Some(part) = self.later.next()
        {
            return Some(Self { part, ..self });
        }
        let is_empty = answers.is_empty() && self.later.is_empty();
        let rest = (!is_empty).then(|| to_json(&Part { pool: self.pool, answers, later: self.later }));
        taken.cache.push((self.pool.address(0), rest));
        None
    }
}
