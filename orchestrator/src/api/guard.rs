//! Who may use the API and the page.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fanfold_common::ids::Digest;

use super::problem::Problem;

#[derive(Clone, Copy)]
pub enum Guard {
    /// Hashes are compared, so that the time taken says nothing of the token.
    Token(Digest),
    LoopbackOnly,
    Closed,
}

impl Guard {
    pub fn new(token: Option<&str>, listener: IpAddr) -> Self {
        match token.map(str::trim).filter(|token| !token.is_empty()) {
            Some(token) => Self::Token(Digest::of(token.as_bytes())),
            None if listener.is_loopback() => Self::LoopbackOnly,
            None => Self::Closed,
        }
    }
}

pub async fn check(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let forbidden = |message| Problem::new(StatusCode::FORBIDDEN, "forbidden", message).into_response();
    let (scheme, credentials) =
        header(&request, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' ')).unwrap_or_default();
    let is_bearer = scheme.eq_ignore_ascii_case("bearer");
    let offered = if is_bearer {
        Some(credentials.trim().into())
    } else {
        basic_password(credentials).filter(|_| scheme.eq_ignore_ascii_case("basic"))
    };
    match guard {
        Guard::Closed => forbidden("set FANFOLD_API_TOKEN to use the API on a listener that is not loopback"),
        Guard::Token(token) if offered.map(|offered| Digest::of(offered.as_bytes())) != Some(token) => {
            let problem = Problem::new(
                StatusCode::UNAUTHORIZED,
                "unauthorized",
                "send FANFOLD_API_TOKEN as a bearer token or a Basic password",
            );
            ([(WWW_AUTHENTICATE, "Basic realm=\"fanfold\"")], problem).into_response()
        }
        // A browser never adds a bearer token by itself, as it does a Basic password.
        Guard::Token(_) if is_bearer => next.run(request).await,
        // Another site's name can be made to resolve to this machine, and its pages are then of the same origin.
        Guard::LoopbackOnly if !names_loopback(&request) => {
            forbidden("without FANFOLD_API_TOKEN, use the host localhost or 127.0.0.1")
        }
        _ if is_from_another_site(&request) => forbidden("other sites' pages may not use this API"),
        _ => next.run(request).await,
    }
}

fn header<'r>(request: &'r Request, name: &str) -> Option<&'r str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

fn basic_password(credentials: &str) -> Option<String> {
    Some(String::from_utf8(BASE64_STANDARD.decode(credentials.trim()).ok()?).ok()?.split_once(':')?.1.into())
}

fn names_loopback(request: &Request) -> bool {
    let authority = header(request, HOST.as_str()).unwrap_or("localhost").parse::<Authority>();
    authority.is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

/// A link from elsewhere to the page is harmless, since the other site cannot read what it opens.
fn is_from_another_site(request: &Request) -> bool {
    let is_link = request.method() == Method::GET
        && header(request, "sec-fetch-dest") == Some("document")
        && !request.uri().path().starts_with("/v1");
    let has_other_origin = header(request, ORIGIN.as_str())
        .is_some_and(|origin| origin.split_once("://").map(|(_, host)| host) != header(request, HOST.as_str()));
    has_other_origin || matches!(header(request, "sec-fetch-site"), Some("cross-site" | "same-site")) && !is_link
}
