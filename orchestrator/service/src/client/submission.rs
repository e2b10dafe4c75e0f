use std::num::NonZeroU32;
use std::path::PathBuf;

use fanfold_common::ids::{Digest, RunId, RunKey};
use fanfold_common::limits::{MIB, ROW_BYTES};
use fanfold_common::money::Money;
use fanfold_common::records::{Offer, Reply, Submitted};
use fanfold_common::run::{
    Batch, Bundle, Controls, DecimalMark, DesiredState, FileFacts, Origin, Row, Run, Spec, State, TextInput,
};
use fanfold_common::{FORMAT, Json, encode, to_json};
use fanfold_language::data;
use fanfold_runtime::clock::Clock;
use fanfold_store::reuse::{NewRows, copy_answers};
use fanfold_store::{StoreError, patiently};

use super::{Client, ClientError, Result};

const UPLOAD_BYTES: usize = MIB;
const RUNS_SEARCHED: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// With the same content, an id that is taken joins its run. Random if not given.
    pub id: Option<RunId>,
    /// What `fanfold runs` calls the workflow.
    pub name: String,
    pub sources: Vec<PathBuf>,
    pub jobs: Option<NonZeroU32>,
    pub priority: i32,
    pub events: bool,
    pub budget: Option<Money>,
    pub origin: Origin,
    pub reply: Option<Reply>,
    pub text_input: TextInput,
    pub offers: Vec<Offer>,
    /// Ask again what kept runs have answered.
    pub is_fresh: bool,
}

/// A run whose input is on its way to the store. Nothing runs until it is sealed.
pub struct Submission {
    client: Client,
    key: RunKey,
    bundle: Json,
    content: blake3::Hasher,
    reuse: Option<Reuse>,
    is_reusing: bool,
    /// Whether its id is taken, so that its content is only to be compared.
    is_joining: bool,
    input_memory: usize,
    uploaded: usize,
    pending: Vec<Json>,
    pending_bytes: usize,
}

struct Reuse {
    from: Client,
    earlier: Run,
    rows: NewRows,
}

impl Client {
    pub async fn submit(&self, bundle: &Bundle, input: Json, options: Options) -> Result<Run> {
        let mut submission = self.begin(bundle);
        submission.push_input(input).await?;
        submission.seal(None, options).await
    }

    pub fn begin(&self, bundle: &Bundle) -> Submission {
        // File names are left out, so that a renamed or moved workflow is the same content.
        let mut content = blake3::Hasher::new();
        content.update(&encode(&Vec::from_iter(bundle.0.values())));
        let client = self.clone();
        let key = RunKey::random();
        let bundle = to_json(bundle);
        Submission {
            client,
            key,
            bundle,
            content,
            reuse: None,
            is_reusing: false,
            is_joining: false,
            input_memory: 0,
            uploaded: 0,
            pending: Vec::new(),
            pending_bytes: 0,
        }
    }
}

impl Submission {
    pub fn rows(&self) -> usize {
        self.uploaded + self.pending.len()
    }

    pub fn key(&self) -> RunKey {
        self.key
    }

    /// Stores nothing if a run has this id, so that it can be joined even when the store is full.
    pub(crate) async fn expect_id(&mut self, id: &RunId) -> Result<()> {
        self.is_joining = self.client.store.run(id).await?.is_some();
        Ok(())
    }

    /// Has equal items take another run's results in place of their calls. It must come before the first row.
    pub fn reuse(&mut self, from: Client, earlier: Run) {
        self.reuse = Some(Reuse { from, earlier, rows: NewRows::default() });
    }

    /// The input of a run that is not a batch.
    pub async fn push_input(&mut self, input: Json) -> Result<()> {
        self.content.update(input.get().as_bytes());
        self.push(input).await
    }

    /// A row's line is not content: a blank line more or less makes the same run.
    pub async fn push_row(&mut self, row: &Row) -> Result<()> {
        self.content.update(row.1.get().as_bytes()).update(b"\n");
        if let Some(reuse) = &mut self.reuse {
            reuse.rows.push(row);
        }
        self.push(to_json(row)).await
    }

    async fn push(&mut self, row: Json) -> Result<()> {
        if row.get().len() > ROW_BYTES {
            return Err(ClientError::TooLarge);
        }
        if self.is_joining {
            self.uploaded += 1;
            return Ok(());
        }
        self.input_memory = self.input_memory.max(data::memory_to_parse(row.get()));
        if self.pending_bytes >= UPLOAD_BYTES {
            patiently(|| self.client.store.upload(self.key, self.uploaded, &self.pending)).await?;
            self.uploaded += self.pending.drain(..).len();
            self.pending_bytes = 0;
        }
        self.pending_bytes += row.get().len();
        self.pending.push(row);
        Ok(())
    }

    /// Copies the results to reuse, once the last row has been pushed.
    pub async fn cache(&mut self) -> Result<()> {
        let Some(Reuse { from, earlier, rows }) = self.reuse.take().filter(|_| !self.is_joining) else { return Ok(()) };
        self.is_reusing = true;
        Ok(copy_answers(from.store(), &earlier, rows, self.client.store(), self.key).await?)
    }

    /// Starts the run, or returns the one that has its id and content already.
    pub async fn seal(mut self, batch: Option<Batch>, options: Options) -> Result<Run> {
        self.cache().await?;
        let Options { jobs, priority, events, budget, .. } = options;
        let controls = Controls { jobs, priority, events, budget, ..Controls::default() };
        let spec = self.spec(batch, options);
        let client = self.client.clone();
        match patiently(|| client.store.submit(&spec, &controls, &self.bundle, &self.pending)).await {
            Ok(Submitted::Created) => return Ok(Run::new(spec, controls, None)),
            Ok(Submitted::IdTaken) => self.abandon().await?,
            Ok(Submitted::Busy) => return self.abandon().await.and(Err(ClientError::Busy)),
            // The run may exist, so its rows must stay. If it does not, they expire.
            Err(StoreError::Unavailable(cause)) => return Err(ClientError::Uncertain(spec.id, cause)),
            Err(error) => return self.abandon().await.and(Err(error.into())),
        }
        match client.run(&spec.id).await? {
            owner if owner.spec.content != spec.content => Err(ClientError::Conflict(spec.id)),
            _ if events => client.record_events(&spec.id).await,
            owner => Ok(owner),
        }
    }

    fn content(&self, batch: Option<&Batch>) -> Digest {
        let as_content = batch.cloned().map(|mut batch| {
            // Only a comma changes how the rows are read.
            batch.decimal_marks.retain(|_, mark| matches!(mark, DecimalMark::Comma | DecimalMark::CommaOrPoint));
            Batch { file: FileFacts::default(), ..batch }
        });
        self.content.clone().update(&encode(&as_content)).finalize().into()
    }

    /// A recent batch with the same workflow and rows that is still running, as after a Ctrl-C on a fleet.
    pub(crate) async fn running_twin(&self, batch: &Batch) -> Result<Option<RunId>> {
        let content = self.content(Some(batch));
        let is_twin = |run: &Run| {
            run.spec.content == content
                && run.status.state == State::Running
                && run.controls.desired == DesiredState::Run
        };
        Ok(self.client.runs(None, RUNS_SEARCHED).await?.0.into_iter().find(is_twin).map(|run| run.spec.id))
    }

    fn spec(&self, batch: Option<Batch>, options: Options) -> Spec {
        let Options { id, name, sources, origin, reply, text_input, offers, is_fresh, .. } = options;
        Spec {
            format: FORMAT,
            id: id.unwrap_or_else(RunId::random),
            key: self.key,
            name,
            bundle: Digest::of(self.bundle.get().as_bytes()),
            content: self.content(batch.as_ref()),
            created_ms: Clock::system().now(),
            rows: self.rows(),
            input_memory: self.input_memory,
            batch,
            sources,
            origin,
            reply,
            text_input,
            offers,
            reuses: self.is_reusing,
            is_fresh,
        }
    }

    pub async fn abandon(self) -> Result<()> {
        Ok(self.client.store.discard(self.key).await?)
    }
}
