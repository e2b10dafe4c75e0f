use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use fanfold_service::catalog::Catalog;
use fanfold_service::client::{ClientError, Watch};
use futures::{StreamExt, TryStreamExt, stream};

use super::problem::{Named, Problem, Result};

/// An event's id is its run's generation and its line, because `resume` starts the log afresh.
struct Reader {
    watch: Watch,
    generation: u32,
    lines_read: usize,
    /// The last event that the client has.
    after: (u32, usize),
}

/// Follow a run's events
///
/// The stream ends when the run stops. Send `Last-Event-ID` to go on from an earlier one.
#[utoipa::path(get, path = "/v1/runs/{id}/events", params(("id" = String, Path, description = "The run's id")), responses(
    (status = 200, description = "Server-sent events, each a line of `--events`", content_type = "text/event-stream"),
    (status = 204, description = "The run has stopped, and there are none after `Last-Event-ID`"),
    (status = "4XX", description = "There is no such run, or the request was refused", body = Problem),
))]
pub async fn stream(
    State(Catalog { client, .. }): State<Catalog>,
    Named(id): Named,
    headers: HeaderMap,
) -> Result<Response> {
    let last_id = headers.get("last-event-id").and_then(|value| value.to_str().ok()?.split_once('-'));
    let after = last_id.and_then(|(generation, line)| generation.parse().ok().zip(line.parse().ok()));
    let watch = client.watch(client.record_events(&id).await?).await?;
    let is_over = watch.run().is_inactive();
    let mut reader = Reader { watch, generation: 0, lines_read: 0, after: after.unwrap_or_default() };
    let first = if is_over { reader.next().await? } else { Some(Vec::new()) };
    // This is what stops a browser from reconnecting for ever.
    if first.is_none() && after.is_some() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let rest = stream::try_unfold(reader, async |mut reader| {
        reader.next().await.map(|events| events.map(|events| (events, reader)))
    });
    let events = stream::iter(first.map(Ok))
        .chain(rest)
        .map_ok(|events| stream::iter(events).map(Ok::<_, ClientError>))
        .try_flatten();
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

impl Reader {
    async fn next(&mut self) -> std::result::Result<Option<Vec<Event>>, ClientError> {
        loop {
            let generation = self.watch.run().controls.generation;
            if std::mem::replace(&mut self.generation, generation) != generation {
                self.lines_read = 0;
            }
            let lines = self.watch.events().await?;
            let mut events = Vec::new();
            for line in String::from_utf8_lossy(&lines).lines() {
                self.lines_read += 1;
                if (generation, self.lines_read) > self.after {
                    events.push(Event::default().id(format!("{generation}-{}", self.lines_read)).data(line));
                }
            }
            match (events.is_empty(), lines.is_empty()) {
                (false, _) => return Ok(Some(events)),
                (_, true) if self.watch.run().is_inactive() => return Ok(None),
                (_, true) => self.watch.changed().await?,
                (_, false) => {}
            }
        }
    }
}
