//! The fleet's two processes.

use std::net::SocketAddr;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use fanfold::{Actions, Capacity, Orchestrator, Shutdown, Worker, fleet};
use fanfold_orchestrator::api;
use fanfold_orchestrator::api::Guard;
use fanfold_orchestrator::intake::Intake;
use fanfold_runtime::config::Config;
use fanfold_service::catalog::Catalog;
use fanfold_telemetry as telemetry;
use prometheus::Registry;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::args::{ListenArgs, WorkerArgs};
use super::{Exit, background};

pub async fn orchestrator(listen: ListenArgs, config: Config) -> Result<Exit> {
    let store = fleet::store(&config).await?;
    store.check_permissions().await?;
    let queue = fleet::queue(&config).await?;
    let registry = Registry::new();
    let shutdown = CancellationToken::new();
    // The leader has this thread. Other programs are served from the background, over connections of their own.
    let settings = config.clone();
    let catalog = Catalog::load(background().spawn(async move { fleet::client(&settings).await }).await??, &config)?;
    let orchestrator = Orchestrator {
        renewer: background().clone(),
        metrics: fanfold_orchestrator::Metrics::new(&registry),
        ..Orchestrator::new(store, queue, &config)
    };
    let signalled = shutdown.clone();
    on_signals(move || signalled.cancel(), || std::process::exit(0))?;
    catalog.names().for_each(|name| orchestrator.metrics.expect_workflow(name));
    let intakes = TaskTracker::new();
    for intake in Intake::all(&catalog, &fleet::broker(&config)?, &config, &orchestrator) {
        intakes.spawn_on(intake.run(orchestrator.leading.subscribe(), shutdown.clone()), background());
    }
    if let Some(address) = listen.listen {
        let guard = Guard::new(std::env::var("FANFOLD_API_TOKEN").ok().as_deref(), address.ip());
        let routes = api::routes(catalog, guard, orchestrator.cap.get());
        let routes = routes.merge(telemetry::routes(registry, orchestrator.health.clone()));
        background().spawn(serve(address, routes)).await??;
    }
    tracing::info!(namespace = config.namespace, "the orchestrator has started");
    // The intake stops first, so that the next leader finds every reply that it leaves owed.
    let resign = CancellationToken::new();
    let stopping = async {
        shutdown.cancelled().await;
        intakes.close();
        intakes.wait().await;
        resign.cancel();
    };
    tokio::join!(orchestrator.run(resign.clone()), stopping);
    Ok(Exit::Succeeded)
}

pub async fn worker(WorkerArgs { slots, allow_exec, listen }: WorkerArgs, config: Config) -> Result<Exit> {
    let mut actions = Actions::new(&config, Capacity { slots: slots.map(Into::into), allow_exec });
    if let Some((_, error)) = actions.unusable.pop() {
        return Err(error.into());
    }
    let store = fleet::store(&config).await?;
    store.check_permissions().await?;
    let queue = fleet::queue(&config).await?;
    let registry = Registry::new();
    let shutdown = Shutdown::default();
    let worker = Worker {
        metrics: fanfold_worker::Metrics::new(&registry),
        ..Worker::new(store, queue, std::sync::Arc::new(actions), &config)
    };
    let gently = shutdown.clone();
    let at_once = shutdown.clone();
    let drain = move || {
        tracing::info!("finishing what is running; signal again to hand it back");
        gently.drain();
    };
    on_signals(drain, move || at_once.hand_back())?;
    if let Some(address) = listen.listen {
        serve(address, telemetry::routes(registry, worker.health.clone())).await?;
    }
    tracing::info!(namespace = config.namespace, "the worker has started");
    worker.run(shutdown).await;
    Ok(Exit::Succeeded)
}

async fn serve(address: SocketAddr, routes: Router) -> Result<()> {
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("give --listen a free address; cannot use {address}"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).into_future());
    Ok(())
}

/// For a command that follows a run: cancelled by the first SIGINT or SIGTERM. The second ends the process.
pub fn interruption() -> Result<CancellationToken> {
    static INTERRUPTED: OnceLock<CancellationToken> = OnceLock::new();
    if INTERRUPTED.get().is_none() {
        let interrupted = INTERRUPTED.get_or_init(CancellationToken::new);
        on_signals(|| interrupted.cancel(), || std::process::exit(Exit::Interrupted as i32))?;
    }
    Ok(INTERRUPTED.wait().clone())
}

/// Acts on the first SIGINT or SIGTERM, and on the second.
fn on_signals(first: impl FnOnce() + Send + 'static, second: impl FnOnce() + Send + 'static) -> Result<()> {
    let _in_the_background = background().enter();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::spawn(async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
        next().await;
        first();
        next().await;
        second();
    });
    Ok(())
}
