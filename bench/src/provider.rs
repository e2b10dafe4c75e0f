//! An instant loopback service, and a model provider that can enforce limits of its own.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse, Response};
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
    pub latency: Duration,
    /// Whether its replies give the limits in headers.
    pub states_limits: bool,
}

impl Meter {
    pub fn new(per_minute: [f64; 2]) -> Self {
        let per_second = per_minute.map(|limit| limit / 60.0);
        Self {
            per_second,
            left: per_second,
            filled: Instant::now(),
            accepted: Vec::new(),
            refused: 0,
            latency: LIMITED_LATENCY,
            states_limits: false,
        }
    }

    fn headers(&self) -> Vec<(String, u64)> {
        let of_unit = |(at, unit): (usize, &str)| {
            let limit = self.per_second[at] * 60.0;
            let remaining = limit - self.per_second[at] + self.left[at];
            [("limit", limit), ("remaining", remaining)]
                .map(|(name, it)| (format!("x-ratelimit-{name}-{unit}"), it as u64))
        };
        ["requests", "tokens"].into_iter().enumerate().filter(|_| self.states_limits).flat_map(of_unit).collect()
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
    let _in_the_runtime = runtime.enter();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    let provider = Arc::new(Provider { address: listener.local_addr().unwrap(), meter: Mutex::default() });
    let echo = async |body: Bytes| ([("content-type", "application/json")], body);
    let routes = Router::new()
        .route("/echo", post(echo))
        .route("/v1/chat/completions", post(complete))
        .with_state(provider.clone());
    runtime.spawn(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).into_future());
    provider
}

async fn complete(State(provider): State<Arc<Provider>>, body: Bytes) -> Response {
    let request: Value = serde_json::from_slice(&body).unwrap();
    let content = &request["messages"][0]["content"];
    let prompt = content.as_str().or(content[0]["text"].as_str()).unwrap_or_default();
    let input_tokens = prompt.len() as u64 / 3;
    let (fits, latency, headers) = match &mut *provider.meter.lock().unwrap() {
        Some(meter) => (meter.accepts([1.0, (input_tokens + ANSWER_TOKENS) as f64]), meter.latency, meter.headers()),
        None => (true, Duration::ZERO, Vec::new()),
    };
    if !fits {
        let error = json!({"error": {"message": "Rate limit reached", "code": "rate_limit_exceeded"}});
        return (StatusCode::TOO_MANY_REQUESTS, AppendHeaders(headers), Json(error)).into_response();
    }
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let total_tokens = input_tokens + ANSWER_TOKENS;
    let usage =
        json!({"prompt_tokens": input_tokens, "completion_tokens": ANSWER_TOKENS, "total_tokens": total_tokens});
    let choice = json!({"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": prompt}});
    let completion = json!({"id": "c", "object": "chat.completion", "created": 0, "model": request["model"], "choices": [choice], "usage": usage});
    (AppendHeaders(headers), Json(completion)).into_response()
}
