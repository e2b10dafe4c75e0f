//! Writes some of a batch's finished rows, whether or not the rows before them have finished.

use anyhow::{Context, Result};
use fanfold_common::run::Spec;

use crate::Client;
use crate::history::History;
use crate::output::Output;
use crate::table::write::Content;

#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// Every finished row, with its result.
    Finished,
    /// The rows that failed or that fell back, as they were read.
    Troubled { failed: bool, fell_back: bool },
}

/// Returns how many cells were marked so that a spreadsheet does not run them as formulas.
pub async fn export(client: &Client, spec: &Spec, selection: Selection, output: Output) -> Result<u64> {
    let batch =
        spec.batch.as_ref().context("--partial, --failed and --fell-back choose rows, and this run is not a batch")?;
    let content = if selection == Selection::Finished { Content::WithResults } else { Content::InputOnly };
    let mut table = output.table(batch, content)?;
    let history = match selection {
        Selection::Troubled { fell_back: true, .. } => Some(History::of(client, spec).await?),
        _ => None,
    };
    for page in spec.pages() {
        let mut fallen_back = Vec::new();
        if let Some(history) = &history {
            fallen_back.extend(history.page(page).await?.filter(|row| row.outcome.has_fallen_back).map(|row| row.row));
        }
        for (number, row, result) in client.finished_rows(spec, page.rows(spec.rows)).await? {
            match selection {
                Selection::Finished => table.write(&row.1, Some(&result))?,
                Selection::Troubled { failed: true, .. } if !result.errors.is_empty() => table.write(&row.1, None)?,
                Selection::Troubled { .. } if fallen_back.contains(&number) => table.write(&row.1, None)?,
                Selection::Troubled { .. } => {}
            }
        }
    }
    let marked = table.finish()?;
    output.publish().map(|()| marked)
}
