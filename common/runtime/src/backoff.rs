use std::fmt::Display;
use std::time::Duration;

const FIRST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(1);

/// Paces the attempts to reach a server, and reports an outage once rather than once an attempt.
#[derive(Default)]
pub struct Backoff {
    wait: Option<Duration>,
    reported: String,
}

impl Backoff {
    pub async fn after(&mut self, error: impl Display) {
        let error = error.to_string();
        if error != self.reported {
            tracing::warn!("{error}; trying again");
            self.reported = error;
        }
        let wait = self.wait.map_or(FIRST, |last| (last * 2).min(LONGEST));
        self.wait = Some(wait);
        tokio::time::sleep(wait.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

/// Repeats a request that is safe to repeat, for as long as it takes to get an answer.
pub async fn until_answered<T, E: Display, F: Future<Output = Result<T, E>>>(mut request: impl FnMut() -> F) -> T {
    let mut backoff = Backoff::default();
    loop {
        let error = match request().await {
            Ok(answer) => return answer,
            Err(error) => error.to_string(),
        };
        backoff.after(error).await;
    }
}
