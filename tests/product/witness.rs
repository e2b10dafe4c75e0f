//! A loopback HTTP service that records every call, and whether its caller hung up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::servers::until;

/// A caller closes its socket a moment after it has moved on. This is shorter than any call of the fault tests.
const HANG_UP_GRACE: Duration = Duration::from_millis(15);

#[derive(Clone)]
pub struct Call {
    /// Counts from 0.
    pub number: usize,
    pub path: String,
    pub query: HashMap<String, String>,
    pub headers: HeaderMap,
    pub body: Value,
    pub bytes: Bytes,
    pub began: Instant,
    pub ended: Option<Instant>,
    pub hung_up: bool,
}

impl Call {
    pub fn id(&self) -> &str {
        self.query.get("id").map_or("", String::as_str)
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Answers with its `id`, after its `ms`.
    pub fn echo(&self) -> Reply {
        Reply::json(json!(self.id())).after(self.query.get("ms").map_or(0, |ms| ms.parse().unwrap()))
    }
}

#[derive(Clone)]
pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    ms: u64,
    is_held: bool,
}

impl Reply {
    pub fn bytes(content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status: 200,
            headers: vec![("content-type", content_type.into())],
            body: body.into(),
            ms: 0,
            is_held: false,
        }
    }

    pub fn json(body: Value) -> Self {
        Self::bytes("application/json", body.to_string())
    }

    pub fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn after(self, ms: u64) -> Self {
        Self { ms, ..self }
    }

    /// Until [`Witness::release`].
    pub fn held(self) -> Self {
        Self { is_held: true, ..self }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

type Script = Box<dyn FnMut(&Call) -> Reply + Send>;

struct Record {
    calls: Mutex<Vec<Call>>,
    script: Mutex<Script>,
    released: tokio::sync::SetOnce<()>,
}

pub struct Witness {
    pub url: String,
    record: Arc<Record>,
    _runtime: tokio::runtime::Runtime,
}

impl Witness {
    pub fn start() -> Self {
        Self::on(0)
    }

    pub fn on(port: u16) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let record = Arc::new(Record {
            calls: Mutex::default(),
            script: Mutex::new(Box::new(Call::echo)),
            released: Default::default(),
        });
        let listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", port))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = axum::Router::new()
            .fallback(serve)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .with_state(record.clone());
        runtime.spawn(axum::serve(listener, routes).into_future());
        Self { url, record, _runtime: runtime }
    }

    pub fn answer(&self, script: impl FnMut(&Call) -> Reply + Send + 'static) {
        *self.record.script.lock() = Box::new(script);
    }

    /// Answers 422 to these ids, and echoes the rest.
    pub fn refuse(&self, ids: &'static [&str]) {
        self.answer(|call| if ids.contains(&call.id()) { call.echo().status(422) } else { call.echo() });
    }

    pub fn release(&self) {
        self.record.released.set(()).unwrap();
    }

    pub fn calls(&self) -> Vec<Call> {
        self.record.calls.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.record.calls.lock().len()
    }

    pub fn ids(&self) -> Vec<String> {
        self.calls().iter().map(|call| call.id().into()).collect()
    }

    pub fn wait_for_calls(&self, count: usize) {
        until(&format!("{count} calls have come"), || (self.count() >= count).then_some(()));
    }

    pub fn wait_for_open(&self, count: usize) {
        let open = || self.record.calls.lock().iter().filter(|call| call.ended.is_none()).count();
        until(&format!("{count} calls are open"), || (open() == count).then_some(()));
    }

    /// The most calls that were ever open at once.
    pub fn peak(&self) -> usize {
        let mut changes = Vec::new();
        for call in self.calls() {
            let ended =
                call.ended.unwrap_or_else(Instant::now) - if call.hung_up { HANG_UP_GRACE } else { Duration::ZERO };
            changes.extend([(call.began, 1), (ended.max(call.began), -1)]);
        }
        changes.sort();
        let levels = changes.iter().scan(0, |level, (_, change)| {
            *level += change;
            Some(*level)
        });
        levels.max().unwrap_or(0) as usize
    }
}

/// Ends its call when the handler returns or, on a hang-up, is dropped.
struct Open<'r>(&'r Record, usize, bool);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let call = &mut self.0.calls.lock()[self.1];
        (call.ended, call.hung_up) = (Some(Instant::now()), self.2);
    }
}

async fn serve(State(record): State<Arc<Record>>, uri: Uri, headers: HeaderMap, bytes: Bytes) -> Response {
    // A hang-up that came before this call is noticed first, however long this thread has been kept waiting.
    for _ in 0..2 {
        tokio::task::yield_now().await;
    }
    let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let (path, body) = (uri.path().into(), serde_json::from_slice(&bytes).unwrap_or_default());
    let mut call =
        Call { number: 0, path, query, headers, body, bytes, began: Instant::now(), ended: None, hung_up: false };
    {
        let mut calls = record.calls.lock();
        call.number = calls.len();
        calls.push(call.clone());
    }
    let mut open = Open(&record, call.number, true);
    let reply = record.script.lock()(&call);
    if reply.is_held {
        record.released.wait().await;
    }
    if reply.ms > 0 {
        tokio::time::sleep(Duration::from_millis(reply.ms)).await;
    }
    open.2 = false;
    drop(open);
    let response = reply
        .headers
        .iter()
        .fold(Response::builder().status(reply.status), |response, (name, value)| response.header(*name, value));
    response.body(reply.body.into()).unwrap()
}
