use std::error::Error;
use std::sync::LazyLock;
use std::time::Duration;

use fanfold_common::action::{Http, Method, Parse, percent_encode};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::Digest;
use fanfold_common::limits::ITEM_BYTES;
use fanfold_common::message::Message;
use fanfold_common::signals::Trouble;
use fanfold_common::slot::Outcome;
use fanfold_common::to_json;
use fanfold_common::trace::TraceParent;
use fanfold_runtime::config::{Address, ConfigError, Setting};
use indexmap::IndexMap;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder};
use url::Url;

use super::reply::Reply;
use super::secrets::Secrets;
use super::{Execution, result_of, secrets, too_large};

const MOST_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than the five seconds after which common servers close an idle connection, which would fail a POST.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// The client for a method follows no redirect that would turn the request into a GET and drop its body. Each is built
/// on first use, since loading the system's certificates takes longer than a small run.
fn client(method: Method) -> &'static reqwest::Result<Client> {
    static FOR_READS: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| build_client(&[]));
    static FOR_POSTS: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| build_client(&[301, 302, 303]));
    static FOR_OTHERS: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| build_client(&[303]));
    match method {
        Method::Get | Method::Head => &FOR_READS,
        Method::Post => &FOR_POSTS,
        Method::Put | Method::Patch | Method::Delete | Method::Options => &FOR_OTHERS,
    }
}

fn build_client(unfollowed: &'static [u16]) -> reqwest::Result<Client> {
    fanfold_runtime::tls::install_provider();
    // Another origin would be sent the service's secrets.
    let same_origin = Policy::custom(|redirect| match redirect.previous() {
        _ if unfollowed.contains(&redirect.status().as_u16()) => redirect.stop(),
        [first, rest @ ..] if first.origin() == redirect.url().origin() && rest.len() < MOST_REDIRECTS => {
            redirect.follow()
        }
        _ => redirect.stop(),
    });
    let client = Client::builder()
        .user_agent(concat!("fanfold/", env!("CARGO_PKG_VERSION")))
        .referer(false)
        .redirect(same_origin);
    client.connect_timeout(CONNECT_TIMEOUT).pool_idle_timeout(IDLE_TIMEOUT).build()
}

pub struct Service {
    name: String,
    base_url: Url,
    headers: HeaderMap,
    query: Vec<(String, String)>,
}

/// What a request says of the item behind it.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub key: Option<Digest>,
    pub trace: Option<TraceParent>,
}

impl Service {
    /// `section` names its part of the configuration.
    pub fn new(
        name: &str,
        section: &str,
        base_url: &Address,
        headers: &IndexMap<String, Setting>,
        query: &IndexMap<String, Setting>,
    ) -> Result<Self, ConfigError> {
        let header = |(name, value): &(String, String)| {
            let (name, mut value) =
                parse_header(name, value).map_err(|cause| ConfigError(format!("[{section}]: {cause}")))?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        let headers = secrets::resolve_all(headers, section)?.iter().map(header).collect::<Result<_, _>>()?;
        Ok(Self {
            name: name.into(),
            base_url: base_url.expose().clone(),
            headers,
            query: secrets::resolve_all(query, section)?,
        })
    }

    pub async fn call(&self, call: Http, message: &Message, secrets: &Secrets) -> Execution {
        match self.send(&call, Context { key: Some(message.idempotency_key()), trace: message.trace }).await {
            Ok(reply) if !reply.status.is_success() && !call.accept.contains(&reply.status.as_u16()) => {
                reply.refusal(reply.status, &self.name, secrets).noting(&reply.body, secrets)
            }
            Ok(reply) => Execution::from(self.read(&call, &reply, secrets)).noting_if_failed(&reply.body, secrets),
            Err(execution) => Execution { usage: None, ..*execution },
        }
    }

    fn read(&self, call: &Http, reply: &Reply, secrets: &Secrets) -> Outcome {
        if call.accept.contains(&reply.status.as_u16()) {
            return Outcome::Succeeded(to_json(&()));
        }
        if !reply.is_text {
            let kind = reply.media_type.as_ref().map_or("of no stated type", |kind| kind.essence_str());
            let cause = format!(
                "the response ({kind}) is binary, or text in a charset that it does not name; fetch it with `exec` or a handler"
            );
            return Outcome::Failed(Failure::new(Code::InvalidOutput, cause));
        }
        let is_json = reply.is_json();
        let body = if is_json && reply.body.trim().is_empty() { "null" } else { &reply.body };
        result_of("the response", body, if is_json { Parse::Json } else { Parse::Text }, secrets)
    }

    pub async fn send(&self, call: &Http, context: Context) -> Result<Reply, Box<Execution>> {
        let unreachable = |error: reqwest::Error| {
            // After a redirect, the first request has arrived even if the second cannot.
            let is_unsent = error.is_connect() && error.url().is_none_or(|url| url.path() == self.url(call).path());
            let cause = format!("cannot reach `{}`: {}", self.name, causes(&error.without_url()));
            let outcome = Outcome::retryable(Failure::new(Code::Connection, cause));
            Box::new(match is_unsent {
                true => Execution::free(outcome).with_trouble(Some(Trouble::Unreachable)),
                false => Execution::from(outcome).with_trouble(Some(Trouble::Failing { retry_after_ms: None })),
            })
        };
        let request = self.request(call, context).map_err(|outcome| Box::new(Execution::free(outcome)))?;
        let mut response = request.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            if body.len() + chunk.len() > ITEM_BYTES {
                return Err(Box::new(too_large("the response").into()));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Reply::new(response.status(), std::mem::take(response.headers_mut()), &body))
    }

    fn request(&self, call: &Http, context: Context) -> Result<RequestBuilder, Outcome> {
        let invalid = |cause: String| Outcome::Failed(Failure::new(Code::InvalidAction, cause));
        let client = client(call.method).as_ref().map_err(|error| {
            Outcome::Blocked(Failure::new(
                Code::Connection,
                format!("the worker cannot set up HTTP: {}; install ca-certificates", causes(error)),
            ))
        })?;
        let mut headers = HeaderMap::new();
        let key = context.key.map(|key| ("idempotency-key".to_owned(), key.to_string()));
        let trace = context.trace.map(|trace| ("traceparent".to_owned(), trace.to_string()));
        let content_type = call.json.as_ref().map(|_| ("content-type".to_owned(), "application/json".to_owned()));
        for (name, value) in key.iter().chain(&trace).chain(&content_type).chain(&call.headers) {
            let (name, value) = parse_header(name, value).map_err(invalid)?;
            headers.insert(name, value);
        }
        // The configuration's come last, so that a workflow cannot replace the service's credentials.
        headers.extend(self.headers.clone());
        let method = <&str>::from(call.method).parse().expect("our methods are HTTP's");
        let request = client.request(method, self.url(call)).headers(headers);
        Ok(match &call.json {
            Some(json) => request.body(json.get().to_owned()),
            None => request,
        })
    }

    fn url(&self, call: &Http) -> Url {
        let (path, written_query) = call.path.split_once('?').unwrap_or((&call.path, ""));
        let mut url = self.base_url.clone();
        if !path.is_empty() {
            url.set_path(&format!(
                "{}/{}",
                self.base_url.path().trim_end_matches('/'),
                path.strip_prefix('/').unwrap_or(path)
            ));
        }
        let own = call.query.iter().filter(|(key, _)| self.query.iter().all(|(configured, _)| configured != key));
        let pairs =
            own.chain(&self.query).map(|(key, value)| format!("{}={}", percent_encode(key), percent_encode(value)));
        let written = [self.base_url.query().unwrap_or_default(), written_query].map(str::to_owned);
        let query = Vec::from_iter(written.into_iter().chain(pairs).filter(|part| !part.is_empty())).join("&");
        url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
        url
    }
}

fn parse_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), String> {
    let parsed = name.parse().map_err(|_| format!("`{name}` cannot be the name of a header"))?;
    let value = HeaderValue::from_bytes(value.as_bytes())
        .map_err(|_| format!("the header `{name}` holds a line break or a control character"));
    Ok((parsed, value?))
}

fn causes(error: &dyn Error) -> String {
    Vec::from_iter(std::iter::successors(Some(error), |error| (*error).source()).map(ToString::to_string)).join(": ")
}
