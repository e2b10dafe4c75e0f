//! Reaches one run, on the fleet or in its local file.

use std::path::Path;

use anyhow::Result;
use fanfold::fleet;
use fanfold::local::{RunFile, Runner, Shelf};
use fanfold_common::Client;
use fanfold_common::client::ClientError;
use fanfold_common::config::Config;
use fanfold_common::ids::RunId;
use fanfold_common::run::Run;

pub struct Session {
    pub id: RunId,
    pub client: Client,
    pub config: Config,
    /// Absent on the fleet.
    pub file: Option<RunFile>,
}

impl Session {
    pub async fn open(id: &RunId, config: Config) -> Result<Self> {
        Self::reach(id, config, Shelf::open).await
    }

    pub async fn create(id: &RunId, config: Config) -> Result<Self> {
        Self::reach(id, config, Shelf::create).await
    }

    async fn reach(id: &RunId, config: Config, find: fn(&Shelf, &RunId) -> Result<RunFile>) -> Result<Self> {
        let (client, file) = match local_shelf(&config).await {
            Some(shelf) => find(&shelf, id).map(|file| (file.client(), Some(file)))?,
            None => (fleet::client(&config).await?, None),
        };
        Ok(Self { id: id.clone(), client, config, file })
    }

    /// The run, with what only a client can know of why it stands still.
    pub async fn run(&self) -> Result<Run> {
        if let Some(file) = &self.file {
            return file.run().await;
        }
        Ok(self.client.explained(self.client.run(&self.id).await?).await?)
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
        self.file.clone().filter(|_| !run.is_at_rest()).map(|file| Runner::start(file, &self.config, run.controls.jobs))
    }

    /// Removes a local file that holds no run.
    pub async fn tidy(self) -> Result<()> {
        match (self.client.run(&self.id).await, self.file) {
            (Err(ClientError::Unknown(_)), Some(file)) => file.remove(),
            _ => Ok(()),
        }
    }
}

/// Absent on the fleet. Local runs have no leader to sweep them, so each command does.
pub async fn local_shelf(config: &Config) -> Option<Shelf> {
    let shelf = config.redis_url.is_none().then(|| Shelf::new(config))?;
    if let Err(error) = shelf.sweep().await {
        tracing::warn!("cannot remove expired runs: {error:#}");
    }
    Some(shelf)
}
