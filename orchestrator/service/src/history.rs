//! What happened to each item of a stored run.

use std::sync::Arc;

use fanfold_common::Json;
use fanfold_common::ids::Path;
use fanfold_common::run::{Page, Spec};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_engine::{PlannedItem, Replay, Replayed};
use fanfold_language::rows::RowReader;
use fanfold_language::{Program, data};
use fanfold_store::StoreError;
use rustc_hash::FxHashMap;

use crate::Client;
use crate::client::ClientError;

pub struct History {
    client: Client,
    spec: Spec,
    program: Arc<Program>,
}

pub struct RowHistory {
    pub row: usize,
    /// As stored: in a batch, with its line.
    pub input: Json,
    /// In the order planned, each with its attempts, oldest first.
    pub items: Vec<(PlannedItem, Vec<Slot>)>,
    pub outcome: Replayed,
}

impl History {
    pub async fn of(client: &Client, spec: &Spec) -> Result<Self, ClientError> {
        let program = Program::from_bundle(&client.bundle(spec).await?, spec.format)
            .map_err(|problems| StoreError::Unreadable(problems.summary()))?;
        Ok(Self { client: client.clone(), spec: spec.clone(), program: program.into() })
    }

    /// Plans the rows of a page again over their slots.
    pub async fn page(&self, page: Page) -> Result<impl Iterator<Item = RowHistory> + use<>, ClientError> {
        let (inputs, slots) = self.client.page(&self.spec, page).await?;
        Ok(self.replay(page, inputs, slots))
    }

    /// Like [`page`](Self::page), unless the rows or their slots take over `memory` bytes.
    pub async fn page_within(
        &self,
        page: Page,
        memory: usize,
    ) -> Result<Option<impl Iterator<Item = RowHistory> + use<>>, ClientError> {
        let (store, Spec { key, input_memory, rows, .. }) = (self.client.store(), &self.spec);
        let rows = page.rows(*rows);
        let (slots, unread) = store.slots_within(*key, page, store.slot_paths(*key, page).await?, memory).await?;
        if !unread.is_empty() || *input_memory > memory {
            return Ok(None);
        }
        let mut inputs = Vec::<Json>::new();
        while inputs.len() < rows.len() {
            let some = store.some_inputs(*key, rows.start + inputs.len()..rows.end).await?;
            if some.is_empty() || inputs.iter().map(|input| input.get().len()).sum::<usize>() > memory {
                return Ok(None);
            }
            inputs.extend(some);
        }
        Ok(Some(self.replay(page, inputs, slots)))
    }

    fn replay(
        &self,
        page: Page,
        inputs: Vec<Json>,
        mut slots: Vec<(Path, Slot)>,
    ) -> impl Iterator<Item = RowHistory> + use<> {
        let spec = self.spec.clone();
        let program = self.program.clone();
        let mut attempts = FxHashMap::<Path, Vec<Slot>>::default();
        // An item's own slot has its last word. Times cannot tell that: two may be equal, or from different clocks.
        slots.sort_by_cached_key(|(path, Slot { attempt, ended_ms, .. })| {
            (path.clone().of_item() == *path, attempt.generation, attempt.number, *ended_ms)
        });
        slots.into_iter().for_each(|(path, slot)| attempts.entry(path.of_item()).or_default().push(slot));
        let mut replay = Replay::new(program.clone());
        let reader = RowReader::of(program, &spec);
        page.rows(spec.rows).zip(inputs).map(move |(row, input)| {
            let (path, accepted) = reader.stored(row, &input);
            let mut items = Vec::new();
            let outcome = replay.row(row, path, accepted, |item| {
                let mut made = attempts.remove(&item.path).unwrap_or_default();
                let action = item.rendered.digest();
                made.retain(|slot| slot.attempt.action == action);
                made.dedup_by_key(|slot| (slot.attempt, slot.ended_ms, std::mem::discriminant(&slot.outcome)));
                let answer = made.last().and_then(|slot| match &slot.outcome {
                    Outcome::Succeeded(json) => Some((slot.ended_ms, data::parse_stored(json.get()))),
                    _ => Some((slot.ended_ms, Err(item.final_failure(slot, &spec)?))),
                });
                items.push((item, made));
                answer
            });
            RowHistory { row, input, items, outcome }
        })
    }
}
