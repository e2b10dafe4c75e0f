//! Which of a run's rows are open. Only their pages are in memory, and only those are read again after a takeover.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use fanfold_common::Json;
use fanfold_common::ids::{Path, RowContent};
use fanfold_common::run::{Page, Paging, RowResult};
use fanfold_common::slot::Slot;
use fanfold_common::tally::Tally;
use rustc_hash::FxHashMap;

/// So many rows in a row that fail for the first time suggest a fault in the workflow rather than in the rows.
pub const FAILURE_STREAK: usize = 50;

/// Some rows of one page, as the store has them.
pub struct StoredRows {
    pub inputs: Vec<Json>,
    pub slots: Vec<(Path, Slot)>,
    /// What each row came to before, if anything.
    pub results: Vec<Option<RowResult>>,
}

#[derive(Default)]
pub struct OpenPage {
    /// Slots that were filled before their item was planned in this session and generation.
    slots: FxHashMap<Path, Slot>,
    pub tally: Tally,
    unfinished: BTreeMap<usize, OpenRow>,
}

#[derive(Default)]
struct OpenRow {
    has_failed_before: bool,
    has_fallen_back: bool,
    content: Option<RowContent>,
}

pub struct Rows {
    total: usize,
    open: BTreeMap<Page, OpenPage>,
    /// Pages that an earlier leader left open.
    to_reopen: VecDeque<Page>,
    next_page: Page,
    /// The rest of a page whose first rows have been loaded.
    unloaded: Range<usize>,
    unstarted: VecDeque<(usize, Json)>,
    next_row: usize,
    closed: Tally,
    /// Of the inputs that have not started, and the slots that have not been taken.
    bytes: usize,
    new_failures: BTreeSet<usize>,
}

impl Rows {
    pub fn new(total: usize, Paging { open, next_row, closed }: Paging) -> Self {
        let next_page = Page(open.last().map_or(0, |last| last.0 + 1).max(next_row.div_ceil(Page::ROWS)));
        let to_reopen = open.into();
        Self {
            total,
            open: Default::default(),
            to_reopen,
            next_page,
            unstarted: Default::default(),
            next_row,
            closed,
            bytes: 0,
            unloaded: 0..0,
            new_failures: Default::default(),
        }
    }

    /// The rows to load next, which are of one page.
    pub fn to_load(&self) -> Option<Range<usize>> {
        let page = self.to_reopen.front().unwrap_or(&self.next_page);
        [self.unloaded.clone(), page.rows(self.total)].into_iter().find(|rows| !rows.is_empty())
    }

    /// The row that starts next.
    fn upcoming(&self) -> Option<usize> {
        self.unstarted.front().map(|(row, _)| *row).or_else(|| Some(self.to_load()?.start))
    }

    pub fn has_unstarted(&self) -> bool {
        self.upcoming().is_some()
    }

    /// Whether rows that an earlier leader started have yet to be started here.
    pub fn is_replaying(&self) -> bool {
        self.upcoming().is_some_and(|row| row < self.next_row)
    }

    /// The next row and its input, unless that must be [loaded](Self::to_load) first.
    pub fn start(&mut self) -> Option<(usize, Json)> {
        let (row, input) = self.unstarted.pop_front()?;
        self.next_row = self.next_row.max(row + 1);
        self.bytes -= input.get().len();
        Some((row, input))
    }

    /// Takes the first of the rows [to load](Self::to_load).
    pub fn load(&mut self, StoredRows { inputs, slots, results }: StoredRows) {
        let Some(rows) = self.to_load() else { return };
        let page = Page::of(rows.start);
        if self.unloaded.is_empty() {
            if self.to_reopen.pop_front().is_none() {
                self.next_page.0 += 1;
            }
            let unfinished = rows.clone().map(|row| (row, OpenRow::default())).collect();
            self.open.insert(page, OpenPage { unfinished, ..OpenPage::default() });
        }
        self.unloaded = rows.start + inputs.len()..rows.end;
        let unfinished = &mut self.open.entry(page).or_default().unfinished;
        for (row, result) in rows.clone().zip(results) {
            unfinished.entry(row).or_default().has_failed_before = result.is_some_and(|result| result.value.is_none());
        }
        slots.into_iter().for_each(|(path, slot)| self.keep_slot(page, path, slot));
        self.bytes += inputs.iter().map(|input| input.get().len()).sum::<usize>();
        self.unstarted.extend(rows.zip(inputs));
    }

    /// Keeps a slot until its item is planned, if its page is open.
    pub fn keep_slot(&mut self, page: Page, path: Path, slot: Slot) {
        if let Some(page) = self.open.get_mut(&page) {
            self.bytes += slot.memory();
            self.bytes -= page.slots.insert(path, slot).as_ref().map_or(0, Slot::memory);
        }
    }

    pub fn has_slot(&self, page: Page, path: &Path) -> bool {
        self.open.get(&page).is_some_and(|page| page.slots.contains_key(path))
    }

    pub fn take_slot(&mut self, page: Page, path: &Path) -> Option<Slot> {
        self.open.get_mut(&page)?.slots.remove(path).inspect(|slot| self.bytes -= slot.memory())
    }

    pub fn page(&mut self, page: Page) -> Option<&mut OpenPage> {
        self.open.get_mut(&page)
    }

    pub fn set_content(&mut self, row: usize, content: RowContent) {
        if let Some(row) = self.page(Page::of(row)).and_then(|page| page.unfinished.get_mut(&row)) {
            row.content = Some(content);
        }
    }

    pub fn content(&self, row: usize) -> RowContent {
        self.open.get(&Page::of(row)).and_then(|page| page.unfinished.get(&row)?.content).unwrap_or(0.into())
    }

    /// A batch counts the rows in which something fell back, once they end. Any other run counts each fallback.
    pub fn note_fallback(&mut self, row: usize, is_batch: bool) {
        let Some(page) = self.open.get_mut(&Page::of(row)) else { return };
        match page.unfinished.get_mut(&row) {
            Some(row) if is_batch => row.has_fallen_back = true,
            _ => page.tally.fell_back += 1,
        }
    }

    /// Returns whether the row completes a streak of new failures.
    pub fn end(&mut self, row: usize, result: &RowResult) -> bool {
        let page = self.open.get_mut(&Page::of(row)).expect("a page is open until its rows have ended");
        let OpenRow { has_failed_before, has_fallen_back, .. } = page.unfinished.remove(&row).unwrap_or_default();
        page.tally.fell_back += usize::from(has_fallen_back);
        *match (&result.value, result.errors.is_empty()) {
            (None, _) => &mut page.tally.rows_failed,
            (Some(_), false) => &mut page.tally.rows_partial,
            (Some(_), true) => &mut page.tally.rows_succeeded,
        } += 1;
        if page.unfinished.is_empty() {
            self.closed += &page.tally;
            self.bytes -= page.slots.values().map(Slot::memory).sum::<usize>();
            self.open.remove(&Page::of(row));
            self.new_failures =
                self.new_failures.split_off(&self.in_order().saturating_sub(FAILURE_STREAK + Page::ROWS));
        }
        result.value.is_none() && !has_failed_before && self.streak_through(row) >= FAILURE_STREAK
    }

    fn streak_through(&mut self, row: usize) -> usize {
        self.new_failures.insert(row);
        let has_failed = |row: &usize| self.new_failures.contains(row);
        (0..row).rev().take(FAILURE_STREAK).take_while(has_failed).count()
            + (row..).take(FAILURE_STREAK).take_while(has_failed).count()
    }

    /// Every row before this one has ended.
    pub fn in_order(&self) -> usize {
        let first_unfinished = self.open.values().next().and_then(|page| page.unfinished.keys().next().copied());
        first_unfinished.or_else(|| self.upcoming()).unwrap_or(self.total)
    }

    pub fn have_all_ended(&self) -> bool {
        self.in_order() == self.total
    }

    pub fn open_pages(&self) -> usize {
        self.open.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The unfinished row that has `count` such rows before it.
    pub fn unfinished_after(&self, count: usize) -> Option<usize> {
        self.open.values().flat_map(|page| page.unfinished.keys()).nth(count).copied()
    }

    pub fn tally(&self) -> Tally {
        let mut tally = self.closed.clone();
        self.open.values().for_each(|page| tally += &page.tally);
        tally
    }

    pub fn paging(&self) -> Paging {
        Paging {
            open: self.open.keys().chain(&self.to_reopen).copied().collect(),
            next_row: self.next_row,
            closed: self.closed.clone(),
        }
    }
}
