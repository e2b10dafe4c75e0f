//! An HTTP response, and what its status means for an item.

use encoding_rs::{Encoding, UTF_8};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::signals::Trouble;
use fanfold_common::slot::Outcome;
use mime::Mime;
use reqwest::StatusCode;
use reqwest::header::{CONTENT_TYPE, HeaderMap};

use super::rate_headers::{is_exhausted, retry_after};
use super::secrets::Secrets;
use super::{Execution, excerpt};

/// A response, read whole and unpacked.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub media_type: Option<Mime>,
    /// With U+FFFD for bytes that are not text.
    pub body: String,
    /// Whether `body` is all that the server meant, rather than a picture or an archive misread.
    pub is_text: bool,
}

impl Reply {
    pub fn new(status: StatusCode, headers: HeaderMap, bytes: &[u8]) -> Self {
        let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.parse::<Mime>().ok());
        let charset = media_type.as_ref().and_then(|kind| kind.get_param(mime::CHARSET));
        let encoding = charset.and_then(|name| Encoding::for_label(name.as_str().as_bytes())).unwrap_or(UTF_8);
        let (body, _, is_malformed) = encoding.decode(bytes);
        let is_binary = is_malformed || body.contains('\0') || media_type.as_ref().is_some_and(is_media);
        Self { status, headers, media_type, is_text: body.is_empty() || !is_binary, body: body.into_owned() }
    }

    pub fn is_json(&self) -> bool {
        self.media_type.as_ref().is_some_and(|kind| kind.subtype() == mime::JSON || kind.suffix() == Some(mime::JSON))
    }

    /// What a status other than 2xx from the server `name` means for the item.
    pub fn refusal(&self, status: StatusCode, name: &str, secrets: &Secrets) -> Execution {
        let note = if status.is_redirection() {
            ", a redirect to another origin or method that is not followed; call its target instead"
        } else {
            ""
        };
        let failure =
            Failure::new(Code::HttpStatus, format!("`{name}` answered {status}{note}{}", excerpt(&self.body, secrets)));
        let retry_after_ms = retry_after(&self.headers);
        let trouble = match status.as_u16() {
            403 if self.asks_to_wait() => Some(Trouble::RateLimited { retry_after_ms }),
            498 | 503 | 529 => Some(Trouble::Unavailable { retry_after_ms }),
            408 | 500 | 502..=599 => Some(Trouble::Failing { retry_after_ms }),
            _ => None,
        };
        let outcome = match status.as_u16() {
            401 => Outcome::Blocked(failure),
            429 if self.body.to_lowercase().contains("request too large") => Outcome::Failed(failure),
            429 => Outcome::Throttled { failure, retry_after_ms },
            408 | 409 | 498 | 500 | 502..=599 => Outcome::Retryable { failure, retry_after_ms },
            _ => Outcome::Failed(failure),
        };
        Execution::from(outcome).with_trouble(trouble)
    }

    /// GitHub says so with a 403, and for its secondary limits sometimes only in the message.
    pub fn asks_to_wait(&self) -> bool {
        retry_after(&self.headers).is_some()
            || is_exhausted(&self.headers)
            || self.body.contains("secondary rate limit")
    }
}

/// A short picture or binary message can happen to be valid UTF-8.
fn is_media(kind: &Mime) -> bool {
    let is_media = [mime::IMAGE, mime::AUDIO, mime::VIDEO, mime::FONT].contains(&kind.type_());
    let is_named = |format: &str| kind.subtype().as_str().ends_with(format);
    (is_media || ["pdf", "protobuf", "msgpack", "cbor", "grpc"].into_iter().any(is_named)) && kind.suffix().is_none()
}
