use std::ops::Range;
use std::time::Duration;

use fanfold_common::run::{Page, Row, RowResult, Run};
use fanfold_store as store;
use fanfold_store::{Listener, Topic};

use super::{Client, ClientError, Result};

/// How long to wait for a notification before looking anyway.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Follows one run, and hands out its results and events as they become final. It rides out any outage of the store.
pub struct Watch {
    client: Client,
    listener: Listener,
    run: Run,
    results_read: usize,
    event_chunks_read: usize,
}

impl Client {
    pub async fn watch(&self, run: Run) -> Result<Watch> {
        let listener = store::through_outages(|| self.store.listen(Topic::Run(run.spec.key))).await?;
        let mut watch = Watch { client: self.clone(), listener, run, results_read: 0, event_chunks_read: 0 };
        watch.refresh().await?;
        Ok(watch)
    }

    pub async fn wait(&self, run: Run, is_ready: impl Fn(&Run) -> bool) -> Result<Run> {
        let mut watch = self.watch(run).await?;
        while !is_ready(&watch.run) {
            watch.changed().await?;
        }
        Ok(watch.run)
    }

    /// Waits until the run is inactive, and returns it with its [result](Self::result).
    pub async fn finish(&self, run: Run) -> Result<(Run, Option<RowResult>)> {
        let key = run.spec.key;
        let mut watch = self.watch(run).await?;
        let mut early = None;
        while !watch.run.is_inactive() {
            watch.listener.wait(POLL_INTERVAL).await;
            let (refreshed, results) = futures::join!(watch.refresh(), self.store.results(key, 0..1));
            refreshed?;
            early = results.ok().and_then(|mut results| results.pop()?);
        }
        // A result read beside the status saves a round trip, but after a `resume` it could be an earlier one.
        let result = match early.filter(|_| watch.run.spec.batch.is_none() && watch.run.controls.generation == 0) {
            Some(result) => Some(result),
            None => self.result(&watch.run).await?,
        };
        Ok((watch.run, result))
    }

    /// Like [`wait`](Self::wait), but after `patience` it returns the run as it then is.
    pub async fn wait_up_to(&self, run: Run, patience: Duration, is_ready: impl Fn(&Run) -> bool) -> Result<Run> {
        if patience.is_zero() {
            return Ok(run);
        }
        let id = run.spec.id.clone();
        match tokio::time::timeout(patience, self.wait(run, is_ready)).await {
            Ok(run) => run,
            Err(_) => self.run(&id).await,
        }
    }
}

impl Watch {
    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Waits until the run may have changed, and reads it again.
    pub async fn changed(&mut self) -> Result<()> {
        self.listener.wait(POLL_INTERVAL).await;
        self.refresh().await
    }

    async fn refresh(&mut self) -> Result<()> {
        let run = store::through_outages(|| self.client.store.run(&self.run.spec.id)).await?;
        let run = run.filter(|run| run.spec.key == self.run.spec.key).ok_or_else(|| self.lost())?;
        if run.controls.generation != self.run.controls.generation {
            self.event_chunks_read = 0;
        }
        self.run = run;
        Ok(())
    }

    /// The next results in input order. None are left for now when it is empty.
    pub async fn results(&mut self) -> Result<Vec<RowResult>> {
        loop {
            let rows = self.unread_rows();
            if rows.is_empty() {
                return Ok(Vec::new());
            }
            let results =
                store::through_outages(|| self.client.store.some_results(self.run.spec.key, rows.clone())).await?;
            if let Some(results) = results.into_iter().collect::<Option<Vec<_>>>() {
                self.results_read += results.len();
                return Ok(results);
            }
            // The store has forgotten some since the status was read: either the whole run, or work that it will redo.
            self.changed().await?;
        }
    }

    /// Hands out the results from the first row again, as is needed after a `resume`.
    pub fn rewind(&mut self) {
        self.results_read = 0;
    }

    /// Like [`results`](Self::results), each with the row that it answers.
    pub async fn rows(&mut self) -> Result<Vec<(Row, RowResult)>> {
        let results = self.results().await?;
        if results.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.results_read - results.len()..self.results_read;
        let inputs = store::through_outages(|| self.client.store.some_inputs(self.run.spec.key, rows.clone())).await?;
        if inputs.is_empty() {
            return Err(self.lost());
        }
        // The results of rows that did not fit in the read are read again.
        self.results_read = rows.start + inputs.len();
        inputs.iter().zip(results).map(|(input, result)| Ok((store::decode(input.get().as_bytes())?, result))).collect()
    }

    /// The next events, as JSON lines. None are left for now when it is empty.
    pub async fn events(&mut self) -> Result<Vec<u8>> {
        // Until the leader has taken up this generation, the stored events are those of the last one.
        if self.run.status.paging.next_row == 0 {
            return Ok(Vec::new());
        }
        let chunks =
            store::through_outages(|| self.client.store.events(self.run.spec.key, self.event_chunks_read)).await?;
        self.event_chunks_read += chunks.len();
        Ok(chunks.concat())
    }

    fn unread_rows(&self) -> Range<usize> {
        self.results_read..self.run.status.rows_in_order.min(self.results_read + 4 * Page::ROWS)
    }

    fn lost(&self) -> ClientError {
        ClientError::Lost(self.run.spec.id.clone())
    }
}
