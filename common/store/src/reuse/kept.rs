//! Shares out the answers of kept runs among the items of one run.
//!
//! A row first gets the answers of a row with the same content, the first such row those of the first. It gets another
//! row's answer only if the run has no row with that content.

use std::cmp::Reverse;
use std::collections::VecDeque;

use fanfold_common::action::MORE_ROOM;
use fanfold_common::ids::{AnswerId, Digest, Path, RowContent, RunKey};
use fanfold_common::reuse::{Found, Request, Reused, Source, Wanted};
use fanfold_common::run::{Row, Spec};
use fanfold_common::slot::{Outcome, Slot};
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::index::{Index, Location};
use crate::{KeptRuns, Result, RunReader, StoreError};

/// A smaller pool is cheap to build again, so it is not kept between lookups.
const SMALLEST_KEPT_POOL: usize = 16;
const ROWS_PER_READ: usize = 4096;
/// How far to look among a row's answers for the one from the item's own step.
const PLACES_SEARCHED: usize = 16;

/// What one run has taken.
pub struct Allotment {
    run: RunKey,
    /// Each with the item that has it.
    taken: FxHashMap<AnswerId, Path>,
    pools: FxHashMap<Digest, Pool>,
    /// Read only once an item might take another row's answer.
    own_rows: Option<FxHashSet<RowContent>>,
}

/// Every place where one answer may be, the newest first.
type Copies = VecDeque<Location>;

/// The answers to one request.
struct Pool {
    by_row: IndexMap<RowContent, VecDeque<Copies>, FxBuildHasher>,
    /// The rows before this one have no answer to spare.
    next_spare: usize,
    size: usize,
}

struct Search<'w> {
    at: usize,
    item: &'w Wanted,
    request: Request,
    source: &'w Source,
    key: Digest,
    copies: Copies,
}

impl Pool {
    fn new(locations: impl Iterator<Item = Location>) -> Self {
        let mut locations = Vec::from_iter(locations);
        locations.sort_by_cached_key(|location| (Reverse(location.recency), location.path.indices()));
        let size = locations.len();
        let mut answers = IndexMap::<_, Copies, FxBuildHasher>::default();
        locations.into_iter().for_each(|it| answers.entry((it.row, it.answer)).or_default().push_back(it));
        let mut by_row = IndexMap::<_, VecDeque<_>, _>::default();
        answers.into_iter().for_each(|((row, _), copies)| by_row.entry(row).or_default().push_back(copies));
        Self { by_row, next_spare: 0, size }
    }

    fn take_own(&mut self, item: &Wanted) -> Option<Copies> {
        let answers = self.by_row.get_mut(&item.row)?;
        if answers.len() == 1 {
            return answers.pop_front();
        }
        let place = item.path.split_row().1;
        let same_place = answers.iter().take(PLACES_SEARCHED).position(|copies| copies[0].path.split_row().1 == place);
        answers.remove(same_place.unwrap_or(0))
    }

    fn take_spare(&mut self, own_rows: &FxHashSet<RowContent>) -> Option<Copies> {
        loop {
            let (row, answers) = self.by_row.get_index_mut(self.next_spare)?;
            match answers.pop_front_if(|_| !own_rows.contains(row)) {
                Some(copies) => return Some(copies),
                None => self.next_spare += 1,
            }
        }
    }
}

impl Allotment {
    /// A run's own pointers say what it took before a takeover or a `resume`.
    pub fn new(run: RunKey, index: &Index) -> Self {
        let taken = index.of_run(run).map(|location| (location.answer, location.path)).collect();
        Self { run, taken, pools: FxHashMap::default(), own_rows: None }
    }

    pub fn note_taken(&mut self, answer: AnswerId, by: &Path) {
        self.taken.insert(answer, by.clone());
    }

    /// Looks among the answers of each item's source at `rank`, for the items that have none yet.
    pub async fn find(
        &mut self,
        stores: Stores<'_>,
        wanted: &[Wanted],
        rank: usize,
        found: &mut [Found],
    ) -> Result<()> {
        let search = |(at, item)| {
            let item: &Wanted = item;
            let (request, source) = item.request.zip(item.sources.get(rank))?;
            let key = request.key(item.attempt.copy, source.version.as_deref());
            let lacks_answer = matches!(found[at], Found::Nothing | Found::EarlierFailure);
            lacks_answer.then(|| Search { at, item, request, source, key, copies: Copies::new() })
        };
        let mut searches = Vec::from_iter(wanted.iter().enumerate().filter_map(search));
        while !searches.is_empty() {
            let mut by_run = IndexMap::<RunKey, Vec<(Search, Location)>>::new();
            for mut search in std::mem::take(&mut searches) {
                if search.copies.is_empty() {
                    search.copies = self.next_answer(&search, stores).await?.unwrap_or_default();
                }
                if let Some(location) = search.copies.pop_front() {
                    by_run.entry(location.run).or_default().push((search, location));
                }
            }
            for (run, reads) in by_run {
                let paths = Vec::from_iter(reads.iter().map(|(_, location)| location.path.clone()));
                let slots = match stores.kept.slots_at(run, &paths).await {
                    Err(StoreError::Unreadable(_)) => vec![None; paths.len()],
                    slots => slots?,
                };
                for ((search, location), slot) in reads.into_iter().zip(slots) {
                    let at = search.at;
                    let outcome = slot.map_or(Found::Nothing, |slot| search.judge(slot, &location));
                    if !matches!(outcome, Found::Answer(_)) {
                        searches.push(search);
                    }
                    if !matches!(outcome, Found::Nothing) {
                        found[at] = outcome;
                    }
                }
            }
            searches.sort_by_key(|search| search.at);
        }
        self.pools.retain(|_, pool| pool.size >= SMALLEST_KEPT_POOL);
        Ok(())
    }

    /// The next answer that the item may have, which no other item then may.
    async fn next_answer(
        &mut self,
        Search { item, key, .. }: &Search<'_>,
        stores: Stores<'_>,
    ) -> Result<Option<Copies>> {
        if !self.pools.contains_key(key) {
            let pool = Pool::new(stores.index.find(*key).filter(|location| location.run != self.run));
            if pool.size == 0 {
                return Ok(None);
            }
            self.pools.insert(*key, pool);
        }
        let pool = self.pools.get_mut(key).expect("it was just added");
        loop {
            let mut copies = pool.take_own(item);
            if copies.is_none() && pool.by_row.keys().any(|row| *row != item.row) {
                if self.own_rows.is_none() {
                    self.own_rows = Some(rows_of(stores.spec, stores.own).await?);
                }
                copies = self.own_rows.as_ref().and_then(|own_rows| pool.take_spare(own_rows));
            }
            let Some(copies) = copies else { return Ok(None) };
            if *self.taken.entry(copies[0].answer).or_insert_with(|| item.path.clone()) == item.path {
                return Ok(Some(copies));
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Stores<'s> {
    pub spec: &'s Spec,
    pub own: &'s dyn RunReader,
    pub kept: &'s dyn KeptRuns,
    pub index: &'s Index,
}

impl Search<'_> {
    fn judge(&self, slot: Slot, location: &Location) -> Found {
        let is_same = slot.version == self.source.version && slot.attempt.action.prefix() == location.action_prefix;
        let Some(choice) = self.source.choice_for(slot.fingerprint).filter(|_| is_same) else { return Found::Nothing };
        let room = location.max_tokens * if slot.attempt.has_more_room { MORE_ROOM } else { 1 };
        let tokens = slot.usage.map_or(room, |usage| usage.output_tokens.min(room.into()) as u32);
        match slot.outcome {
            Outcome::Succeeded(result) if tokens <= self.request.most_tokens => Found::Answer(Reused {
                result,
                choice,
                fingerprint: slot.fingerprint,
                id: Some(location.answer),
                fits_in_tokens: Some(tokens),
            }),
            // A failure that still has its signals was never found to be the item's own.
            Outcome::Failed(_) | Outcome::Retryable { .. } if slot.signals.trouble.is_none() => Found::EarlierFailure,
            _ => Found::Nothing,
        }
    }
}

async fn rows_of(spec: &Spec, store: &dyn RunReader) -> Result<FxHashSet<RowContent>> {
    let mut contents = FxHashSet::default();
    let mut first = 0;
    while first < spec.rows {
        let inputs = store.some_inputs(spec.key, first..spec.rows.min(first + ROWS_PER_READ)).await?;
        first += if inputs.is_empty() { spec.rows } else { inputs.len() };
        contents.extend(inputs.iter().map(|input| Row::content_of(input, spec)));
    }
    Ok(contents)
}
