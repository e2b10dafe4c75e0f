//! Fills a new run's cache from an earlier run.

use fanfold_common::ids::{AnswerId, Digest, RunKey};
use fanfold_common::limits::MIB;
use fanfold_common::run::{Row, Run, State};
use fanfold_common::slot::Outcome;
use fanfold_common::{FORMAT, to_json};
use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Answer, Part, Pool};
use crate::{Store, decode, patiently};

const PART_ANSWERS: usize = 256;
const PART_BYTES: usize = MIB;

/// The rows of the new run, by their content.
#[derive(Default)]
pub struct NewRows(Vec<(Digest, usize)>);

impl NewRows {
    pub fn push(&mut self, row: &Row) {
        self.0.push((content(row), self.0.len()));
    }
}

fn content(row: &Row) -> Digest {
    Digest::of(row.1.get().as_bytes())
}

/// Pairs the earlier run's rows with the new ones: the first of some content with the first, and so on.
struct Pairing {
    sorted: Vec<(Digest, usize)>,
    /// At the first of each content, how many of that content are paired.
    paired: Vec<usize>,
    /// By earlier row.
    new_rows: Vec<Option<usize>>,
}

impl Pairing {
    fn new(NewRows(mut sorted): NewRows) -> Self {
        sorted.sort_unstable();
        Self { paired: vec![0; sorted.len()], sorted, new_rows: Vec::new() }
    }

    fn add(&mut self, earlier: &Row) {
        let content = content(earlier);
        let first = self.sorted.partition_point(|(other, _)| *other < content);
        let next = self.paired.get(first).and_then(|paired| self.sorted.get(first + paired));
        let new_row = next.filter(|(other, _)| *other == content).map(|(_, row)| *row);
        if new_row.is_some() {
            self.paired[first] += 1;
        }
        self.new_rows.push(new_row);
    }

    fn pool(&self, key: Digest, earlier_row: Option<usize>) -> Pool {
        Pool { key, row: earlier_row.and_then(|row| *self.new_rows.get(row)?) }
    }
}

/// The answers are copied, so the earlier run may then be deleted.
pub async fn copy_answers(
    from: &dyn Store,
    earlier: &Run,
    rows: NewRows,
    to: &dyn Store,
    run: RunKey,
) -> crate::Result<()> {
    let spec = &earlier.spec;
    let mut pairing = Pairing::new(rows);
    let mut cache = Cache { store: to, run, parts: FxHashMap::default() };
    // The entries of the earlier cache that are accounted for. Format 1 left in it what its items had taken.
    let mut seen = FxHashSet::default();
    for page in spec.pages() {
        if spec.batch.is_some() {
            let inputs = patiently(|| from.inputs(spec.key, page.rows(spec.rows))).await?;
            for input in inputs {
                pairing.add(&decode(input.get().as_bytes())?);
            }
        }
        let mut slots = patiently(|| from.slots(spec.key, page)).await?;
        slots.sort_by_cached_key(|(path, _)| (path.indices(), path.without_indices()));
        let mut answers = Vec::new();
        for (path, slot) in slots {
            let Outcome::Succeeded(result) = slot.outcome else { continue };
            let key = slot.attempt.reuse_key(slot.version.as_deref());
            let (row, place) = path.split_row();
            let id = slot.copy_of.or(Some(AnswerId::of(spec.key, &path, slot.attempt.action)));
            answers.push((pairing.pool(key, row), Answer { place, fingerprint: slot.fingerprint, result, id }));
            if spec.format == 1 && spec.reuses {
                seen.insert(key);
            }
        }
        cache.add(answers).await?;
    }
    // A run that did not get to its end has not taken up all that was cached for it.
    let mut cursor = (spec.reuses && earlier.status.state != State::Succeeded).then_some(0);
    while let Some(at) = cursor {
        let (next, entries) = patiently(|| from.scan_cache(spec.key, at)).await?;
        let mut answers = Vec::new();
        for (address, entry) in
            entries.into_iter().filter(|(address, entry)| Part::is_in(spec.format, entry) && seen.insert(*address))
        {
            let part = Part::read(spec.format, address, entry)?;
            let pool = pairing.pool(part.pool.key, part.pool.row);
            answers.extend(part.answers.into_iter().map(|answer| (pool, answer)));
        }
        cache.add(answers).await?;
        cursor = (next != 0).then_some(next);
    }
    cache.link_parts().await
}

struct Cache<'s> {
    store: &'s dyn Store,
    run: RunKey,
    /// How many parts each pool has.
    parts: FxHashMap<Pool, u32>,
}

impl Cache<'_> {
    async fn add(&mut self, answers: Vec<(Pool, Answer)>) -> crate::Result<()> {
        let mut pools = IndexMap::<Pool, Vec<Answer>>::new();
        answers.into_iter().for_each(|(pool, answer)| pools.entry(pool).or_default().push(answer));
        let mut entries = Vec::new();
        for (pool, answers) in pools {
            let parts = self.parts.entry(pool).or_default();
            let mut rest = answers.into_iter().peekable();
            while rest.peek().is_some() {
                let mut answers = Vec::new();
                let mut bytes = 0;
                while let Some(answer) = rest.next_if(|_| answers.len() < PART_ANSWERS && bytes < PART_BYTES) {
                    bytes += answer.result.get().len();
                    answers.push(answer);
                }
                entries.push((pool.address(*parts), to_json(&Part { pool, answers, later: 0..0 })));
                *parts += 1;
            }
        }
        patiently(|| self.store.cache(self.run, &entries)).await
    }

    /// Tells the first part of each pool of the others.
    async fn link_parts(self) -> crate::Result<()> {
        let split = Vec::from_iter(self.parts.into_iter().filter(|(_, parts)| *parts > 1));
        for pools in split.chunks(PART_ANSWERS) {
            let addresses = Vec::from_iter(pools.iter().map(|(pool, _)| pool.address(0)));
            let firsts = patiently(|| self.store.cached(self.run, &addresses)).await?;
            let mut entries = Vec::new();
            for ((address, first), (_, parts)) in addresses.into_iter().zip(firsts).zip(pools) {
                let Some(first) = first else { continue };
                entries.push((address, to_json(&Part { later: 1..*parts, ..Part::read(FORMAT, address, first)? })));
            }
            patiently(|| self.store.cache(self.run, &entries)).await?;
        }
        Ok(())
    }
}
