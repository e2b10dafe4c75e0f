//! The fleet's two processes.

use anyhow::{Context, Result};
use fanfold::{Actions, Capacity, Orchestrator, Shutdown, Worker, fleet};
use fanfold_common::config::Config;
use fanfold_common::telemetry::{self, Health};
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Exit;
use super::args::{ListenArgs, WorkerArgs};

pub async fn orchestrator(listen: ListenArgs, config: Config) -> Result<Exit> {
    let (store, queue) = (fleet::store(&config).await?, fleet::queue(&config).await?);
    let (registry, shutdown) = (Registry::new(), CancellationToken::new());
    let orchestrator = Orchestrator {
        metrics: fanfold_orchestrator::Metrics::new(&registry),
        ..Orchestrator::new(store, queue, &config)
    };
    let resign = shutdown.clone();
    on_signals(move || resign.cancel(), || std::process::exit(0))?;
    serve(listen, registry, orchestrator.health.clone()).await?;
    tracing::info!(namespace = config.namespace, "the orchestrator has started");
    orchestrator.run(shutdown).await;
    Ok(Exit::Succeeded)
}

pub async fn worker(WorkerArgs { slots, allow_exec, listen }: WorkerArgs, config: Config) -> Result<Exit> {
    let mut actions = Actions::new(&config, Capacity { slots: slots.map(Into::into), allow_exec });
    if let Some((_, error)) = actions.unusable.pop() {
        return Err(error.into());
    }
    let (store, queue) = (fleet::store(&config).await?, fleet::queue(&config).await?);
    let (registry, shutdown) = (Registry::new(), Shutdown::default());
    let worker = Worker {
        metrics: fanfold_worker::Metrics::new(&registry),
        ..Worker::new(store, queue, std::sync::Arc::new(actions), &config)
    };
    let (gently, at_once) = (shutdown.clone(), shutdown.clone());
    let drain = move || {
        tracing::info!("finishing what is running; signal again to hand it back");
        gently.drain();
    };
    on_signals(drain, move || at_once.hand_back())?;
    serve(listen, registry, worker.health.clone()).await?;
    tracing::info!(namespace = config.namespace, "the worker has started");
    tokio::spawn(worker.run(shutdown)).await?;
    Ok(Exit::Succeeded)
}

async fn serve(ListenArgs { listen }: ListenArgs, registry: Registry, health: Health) -> Result<()> {
    if let Some(address) = listen {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("give --listen a free address; cannot use {address}"))?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        tokio::spawn(telemetry::serve(listener, registry, health));
    }
    Ok(())
}

/// Acts on the first SIGINT or SIGTERM, and on the second.
pub fn on_signals(first: impl FnOnce() + Send + 'static, second: impl FnOnce() + Send + 'static) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::spawn(async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
        next().await;
        first();
        next().await;
        second();
    });
    Ok(())
}
