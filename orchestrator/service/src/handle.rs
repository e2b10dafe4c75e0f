//! Reaches one run, on the fleet or in its local file.

use std::sync::Arc;

use anyhow::Result;
use fanfold_common::ids::{RunId, RunKey};
use fanfold_common::run::{Run, Upload};
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_store::redis::RedisStore;

use crate::local::{LocalRuns, RunFile, UploadLock};
use crate::runs::{dated, local_runs};
use crate::{Client, fleet};

pub struct RunHandle {
    pub id: RunId,
    pub client: Client,
    pub config: Config,
    home: Home,
}

enum Home {
    Local(RunFile, Option<UploadLock>),
    Fleet(Arc<RedisStore>),
}

impl RunHandle {
    pub async fn open(id: &RunId, config: Config) -> Result<Self> {
        let home = match local_runs(&config).await {
            Some(runs) => Home::Local(runs.open(id)?, None),
            None => Home::Fleet(fleet::store(&config).await?),
        };
        Ok(Self::at(home, id, config))
    }

    /// For a run that is about to be submitted. [`end_upload`](Self::end_upload) must follow.
    pub(crate) async fn create(id: &RunId, config: Config) -> Result<Self> {
        let home = match local_runs(&config).await {
            Some(runs) => runs.create(id).await.map(|(file, lock)| Home::Local(file, Some(lock)))?,
            None => Home::Fleet(fleet::store(&config).await?),
        };
        Ok(Self::at(home, id, config))
    }

    fn at(home: Home, id: &RunId, config: Config) -> Self {
        let client = match &home {
            Home::Local(file, _) => file.client(),
            Home::Fleet(store) => Client::new(store.clone()),
        };
        Self { id: id.clone(), client, config, home }
    }

    /// Absent on the fleet.
    pub fn file(&self) -> Option<&RunFile> {
        if let Home::Local(file, _) = &self.home { Some(file) } else { None }
    }

    /// Lets `runs` and `delete` see the upload, in case this command is killed. A local one is its own file.
    pub(crate) async fn begin_upload(&self, key: RunKey, name: &str) -> Result<()> {
        let Home::Fleet(store) = &self.home else { return Ok(()) };
        let upload = Upload { id: self.id.clone(), name: name.into(), started_ms: Clock::system().now() };
        Ok(store.note_upload(key, &upload).await?)
    }

    /// Removes a local file that holds no run.
    pub(crate) async fn end_upload(&mut self) {
        let Home::Local(_, lock) = &mut self.home else { return };
        *lock = None;
        let _else_it_is_swept = LocalRuns::new(&self.config).tidy(&self.id).await;
    }

    /// The run, with what only a client can know of why it stands still.
    pub async fn run(&self) -> Result<Run> {
        Ok(match self.file() {
            Some(file) => dated(file.run().await?, &self.config),
            None => self.client.explained(self.client.run(&self.id).await?).await?,
        })
    }
}
