//! An instant loopback service, and a model provider that can enforce limits of its own.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};

pub const ANSWER_TOKENS: u64 = 30;
const LIMITED_LATENCY: Duration = Duration::from_millis(200);

pub struct Provider {
    pub address: SocketAddr,
    pub meter: Mutex<Option<Meter>>,
}

/// Buckets of requests and of tokens, which hold one second's worth: a limit for each minute, enforced by the second.
pub struct Meter {
    per_second: [f64; 2],
    left: [f64; 2],
    filled: Instant,
    /// When each call was accepted, and what it used.
    pub accepted: Vec<(Instant, [f64; 2])>,
    pub refused: usize,
}

impl Meter {
    pub fn new(per_minute: [f64; 2]) -> Self {
        let per_second = per_minute.map(|limit| limit / 60.0);
        Self { per_second, left: per_second, filled: Instant::now(), accepted: Vec::new(), refused: 0 }
    }

    fn accepts(&mut self, used: [f64; 2]) -> bool {
        let elapsed = std::mem::replace(&mut self.filled, Instant::now()).elapsed().as_secs_f64();
        self.left = [0, 1].map(|at| (self.left[at] + elapsed * self.per_second[at]).min(self.per_second[at]));
        let fits = (0..2).all(|at| self.left[at] >= used[at]);
        if fits {
            self.left = [0, 1].map(|at| self.left[at] - used[at]);
            self.accepted.push((self.filled, used));
        }
        self.refused += usize::from(!fits);
        fits
    }
}

pub fn start(runtime: &tokio::runtime::Runtime) -> Arc<Provider> {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let provider = Arc::new(Provider { address: listener.local_addr().unwrap(), meter: Mutex::default() });
    let echo = async |body: Bytes| ([("content-type", "application/json")], body);
    let routes = Router::new()
        .route("/echo", post(echo))
        .route("/v1/chat/completions", post(complete))
        .with_state(provider.clone());
    runtime.spawn(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).into_future());
    provider
}

async fn complete(State(provider): State<Arc<Provider>>, body: Bytes) -> Result<Json<Value>, StatusCode> {
    let request: Value = serde_json::from_slice(&body).unwrap();
    let prompt = request["messages"][0]["content"].as_str().unwrap();
    let input_tokens = prompt.len() as u64 / 3;
    let verdict = provider
        .meter
        .lock()
        .unwrap()
        .as_mut()
        .map(|meter| meter.accepts([1.0, (input_tokens + ANSWER_TOKENS) as f64]));
    match verdict {
        Some(false) => return Err(StatusCode::TOO_MANY_REQUESTS),
        Some(true) => tokio::time::sleep(LIMITED_LATENCY).await,
        None => {}
    }
    let usage = json!({"prompt_tokens": input_tokens, "completion_tokens": ANSWER_TOKENS});
    Ok(Json(json!({"choices": [{"finish_reason": "stop", "message": {"content": prompt}}], "usage": usage})))
}
