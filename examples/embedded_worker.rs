//! A worker that serves the `score` handler from Rust: `cargo run --example embedded_worker`, beside an orchestrator.

use std::sync::Arc;

use fanfold::{Actions, Capacity, Config, Handler, HandlerError, Request, Shutdown, Worker, async_trait, fleet};
use serde_json::Value;

struct WordCount;

#[async_trait]
impl Handler for WordCount {
    async fn handle(&self, request: Request) -> Result<Value, HandlerError> {
        let text = request.input.as_str().ok_or(HandlerError { message: "expected text".into(), retry: false })?;
        Ok(text.split_whitespace().count().into())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let config = Config::load(None)?;
    let actions = Actions::new(&config, Capacity::default()).with_handler("score", WordCount);
    let worker = Worker::new(fleet::store(&config).await?, fleet::queue(&config).await?, Arc::new(actions), &config);
    let shutdown = Shutdown::default();
    let working = tokio::spawn(worker.run(shutdown.clone()));
    tokio::signal::ctrl_c().await?;
    shutdown.drain();
    Ok(working.await?)
}
