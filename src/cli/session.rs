//! Reaches one run, on the fleet or in its local file.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use fanfold::fleet;
use fanfold::local::{RunFile, Runner, Shelf, UploadLock};
use fanfold_common::ids::{RunId, RunKey};
use fanfold_common::run::{Run, Upload};
use fanfold_runtime::clock::Clock;
use fanfold_runtime::config::Config;
use fanfold_service::Client;
use fanfold_store::redis::RedisStore;

pub struct Session {
    pub id: RunId,
    pub client: Client,
    pub config: Config,
    home: Home,
}

enum Home {
    Local(RunFile, Option<UploadLock>),
    Fleet(Arc<RedisStore>),
}

impl Session {
    pub async fn open(id: &RunId, config: Config) -> Result<Self> {
        let home = match local_shelf(&config).await {
            Some(shelf) => Home::Local(shelf.open(id)?, None),
            None => Home::Fleet(fleet::store(&config).await?),
        };
        Ok(Self::at(home, id, config))
    }

    /// For a run that is about to be submitted. [`end_upload`](Self::end_upload) must follow.
    pub async fn create(id: &RunId, config: Config) -> Result<Self> {
        let home = match local_shelf(&config).await {
            Some(shelf) => shelf.create(id).await.map(|(file, lock)| Home::Local(file, Some(lock)))?,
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
    pub async fn begin_upload(&self, key: RunKey, name: &str) -> Result<()> {
        let Home::Fleet(store) = &self.home else { return Ok(()) };
        let upload = Upload { id: self.id.clone(), name: name.into(), started_ms: Clock::system().now() };
        Ok(store.note_upload(key, &upload).await?)
    }

    /// Removes a local file that holds no run.
    pub async fn end_upload(&mut self) {
        let Home::Local(_, lock) = &mut self.home else { return };
        *lock = None;
        let _else_it_is_swept = Shelf::new(&self.config).tidy(&self.id).await;
    }

    /// The run, with what only a client can know of why it stands still.
    pub async fn run(&self) -> Result<Run> {
        Ok(match self.file() {
            Some(file) => dated(file.run().await?, &self.config),
            None => self.client.explained(self.client.run(&self.id).await?).await?,
        })
    }

    /// A command for this run, as the user should type it.
    pub fn command(&self, verb: &str, output: Option<&Path>) -> String {
        let option = |name: &str, path: Option<&Path>| {
            let text = path.map(Path::to_string_lossy);
            let is_plain = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "_-./".contains(c));
            text.map(|text| {
                if is_plain(&text) {
                    format!(" {name} {text}")
                } else {
                    format!(" {name} '{}'", text.replace('\'', r"'\''"))
                }
            })
            .unwrap_or_default()
        };
        format!(
            "`fanfold {verb} {}{}{}`",
            self.id,
            option("-o", output),
            option("--config", self.config.file.as_deref())
        )
    }

    /// In local mode, runs the run here whenever no other process does.
    pub fn attend(&self, run: &Run) -> Option<Runner> {
        let _in_the_background = super::background().enter();
        let file = self.file().filter(|_| !run.is_at_rest())?;
        Some(Runner::start(file.clone(), &self.config, run.controls.jobs))
    }
}

/// A fleet's leader says when a run expires. A local run expires by the settings of whichever command looks.
pub fn dated(run: Run, config: &Config) -> Run {
    if config.redis_url.is_some() { run } else { Run { status: run.status.kept_for(config.retention()), ..run } }
}

/// Absent on the fleet. Local runs have no leader to sweep them, so each command does.
pub async fn local_shelf(config: &Config) -> Option<Shelf> {
    let shelf = config.redis_url.is_none().then(|| Shelf::new(config))?;
    if let Err(error) = shelf.sweep().await {
        tracing::warn!("cannot remove expired runs: {error:#}");
    }
    Some(shelf)
}
