//! Which of a run's rows are open. Only their pages are in memory, and only those are read again after a takeover.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fanfold_common::Json;
use fanfold_common::ids::{Path, RowContent};
use fanfold_common::run::{Page, Paging, RowResult};
use fanfold_common::slot::Slot;
use fanfold_common::tally::Tally;
use rustc_hash::FxHashMap;

/// So many rows in a row that fail for the first time suggest a fault in the workflow rather than in the rows.
pub const FAILURE_STREAK: usize = 50;

/// A page as the store has it.
pub struct StoredPage {
    pub inputs: Vec<Json>,
    pub slots: Vec<(Path, Slot)>,
    /// What each row came to before, if anything.
    pub results: Vec<Option<RowResult>>,
}

pub struct OpenPage {
    /// Slots that were filled before their item was planned in this session and generation.
    pub slots: FxHashMap<Path, Slot>,
    pub tally: Tally,
    unfinished: BTreeMap<usize, OpenRow>,
    input_bytes: usize,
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
    unstarted: VecDeque<(usize, Json)>,
    next_row: usize,
    closed: Tally,
    input_bytes: usize,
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
            input_bytes: 0,
            new_failures: Default::default(),
        }
    }

    fn page_to_load(&self) -> Option<Page> {
        self.to_reopen.front().copied().or(Some(self.next_page).filter(|page| !page.rows(self.total).is_empty()))
    }

    /// The row that starts next.
    fn upcoming(&self) -> Option<usize> {
        self.unstarted.front().map(|(row, _)| *row).or_else(|| Some(self.page_to_load()?.rows(self.total).start))
    }

    pub fn has_unstarted(&self) -> bool {
        self.upcoming().is_some()
    }

    /// Whether rows that an earlier leader started have yet to be started here.
    pub fn is_replaying(&self) -> bool {
        self.upcoming().is_some_and(|row| row < self.next_row)
    }

    /// The next row and its input, or else the page that must be loaded first.
    pub fn start(&mut self) -> Result<(usize, Json), Option<Page>> {
        let (row, input) = self.unstarted.pop_front().ok_or_else(|| self.page_to_load())?;
        self.next_row = self.next_row.max(row + 1);
        Ok((row, input))
    }

    pub fn load(&mut self, page: Page, StoredPage { inputs, slots, results }: StoredPage) {
        if self.to_reopen.pop_front().is_none() {
            self.next_page.0 += 1;
        }
        let rows = page.rows(self.total);
        let has_failed = |at: usize| {
            results.get(at).is_some_and(|result| result.as_ref().is_some_and(|result| result.value.is_none()))
        };
        let unfinished = rows
            .clone()
            .enumerate()
            .map(|(at, row)| (row, OpenRow { has_failed_before: has_failed(at), ..OpenRow::default() }))
            .collect();
        let input_bytes = inputs.iter().map(|input| input.get().len()).sum();
        self.input_bytes += input_bytes;
        self.unstarted.extend(rows.zip(inputs));
        self.open.insert(
            page,
            OpenPage { slots: slots.into_iter().collect(), tally: Tally::default(), unfinished, input_bytes },
        );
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
            self.input_bytes -= page.input_bytes;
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

    pub fn input_bytes(&self) -> usize {
        self.input_bytes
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
