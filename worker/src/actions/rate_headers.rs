//! What a response's headers say of rate limits, and of how long to wait.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use fanfold_common::signals::Signals;
use fanfold_common::time::{Millis, millis};
use reqwest::header::HeaderMap;

/// A limit for each minute is whole again within this long.
const LONGEST_RESET_SECONDS: f64 = 120.0;
const DAY_SECONDS: f64 = 86_400.0;

fn text<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// Azure writes -1 for what it does not know.
fn number(headers: &HeaderMap, name: &str) -> Option<f64> {
    text(headers, name)?.parse().ok().filter(|number| (0.0..1e15).contains(number))
}

/// Reads `6m0s`, `2.5s` or a number of seconds.
fn seconds(headers: &HeaderMap, name: &str) -> Option<f64> {
    number(headers, name).or_else(|| Some(humantime::parse_duration(text(headers, name)?).ok()?.as_secs_f64()))
}

/// The limits that a provider states, under OpenAI's names.
pub fn stated_limits(headers: &HeaderMap) -> Signals {
    let tokens = ["tokens", "project-tokens"].into_iter().filter_map(|unit| allowance(headers, unit));
    let tokens = tokens.min_by_key(|allowance| allowance.per_minute);
    Signals {
        rpm: allowance(headers, "requests").map(|allowance| allowance.per_minute),
        tpm: tokens.as_ref().map(|allowance| allowance.per_minute),
        tokens_counted: tokens.and_then(|allowance| allowance.used).map(|used| used as u64),
        ..Signals::default()
    }
}

struct Allowance {
    per_minute: NonZeroU64,
    used: Option<f64>,
}

/// Groq gives a day's requests under the same name. That is a quota and not a pace, and only its reset shows it.
fn allowance(headers: &HeaderMap, unit: &str) -> Option<Allowance> {
    let limit = number(headers, &format!("x-ratelimit-limit-{unit}"))?;
    let used = number(headers, &format!("x-ratelimit-remaining-{unit}")).map(|left| limit - left);
    let used = used.filter(|used| *used > 0.0);
    let reset = seconds(headers, &format!("x-ratelimit-reset-{unit}")).unwrap_or(0.0);
    let period = seconds(headers, &format!("x-ratelimit-renewalperiod-{unit}")).filter(|period| *period > 0.0);
    let refills_in_a_day = used.is_some_and(|used| (0.4..1.1).contains(&(reset * limit / used / DAY_SECONDS)));
    if reset.max(period.unwrap_or(0.0)) > LONGEST_RESET_SECONDS || refills_in_a_day && period.is_none() {
        return None;
    }
    Some(Allowance { per_minute: NonZeroU64::new((limit * 60.0 / period.unwrap_or(60.0)) as u64)?, used })
}

/// Milliseconds, seconds or a date. Nothing if it is unreadable or in the past. Azure may say 0 ms beside 1 s.
pub fn retry_after(headers: &HeaderMap) -> Option<Millis> {
    let in_ms = number(headers, "retry-after-ms").filter(|ms| *ms > 0.0);
    let until_date = || until(httpdate::parse_http_date(text(headers, "retry-after")?).ok()?);
    let until_reset = || {
        let reset = number(headers, "x-ratelimit-reset").filter(|_| is_exhausted(headers))?;
        until(SystemTime::UNIX_EPOCH + Duration::from_secs_f64(reset))
    };
    let given = in_ms.or(number(headers, "retry-after").map(|seconds| seconds * 1000.0));
    given.map(|ms| ms as Millis).or_else(until_date).or_else(until_reset)
}

/// Under GitHub's names, which many services share.
pub fn is_exhausted(headers: &HeaderMap) -> bool {
    number(headers, "x-ratelimit-remaining") == Some(0.0)
}

fn until(time: SystemTime) -> Option<Millis> {
    time.duration_since(SystemTime::now()).ok().map(millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.split(',').map(|line| line.trim().split_once(' ').unwrap());
        pairs
            .map(|(name, value)| (name.replace('~', "x-ratelimit-").parse().unwrap(), value.parse().unwrap()))
            .collect()
    }

    #[test]
    fn only_a_limit_for_a_short_period_is_a_pace() {
        for (lines, rpm) in [
            ("~limit-requests 500, ~remaining-requests 499, ~reset-requests 120ms", Some(500)),
            ("~limit-requests 500", Some(500)),
            ("~limit-requests 14400, ~remaining-requests 14370, ~reset-requests 2m59.56s", None),
            ("~limit-requests 14400, ~remaining-requests 14399, ~reset-requests 6s", None),
            ("~limit-requests 50, ~renewalperiod-requests 10", Some(300)),
            ("~limit-requests -1, ~remaining-requests -1, ~reset-requests 0", None),
            ("~limit-requests 0", None),
            ("~limit-requests NaN", None),
        ] {
            assert_eq!(stated_limits(&headers(lines)).rpm.map(u64::from), rpm, "{lines}");
        }
        let signals =
            stated_limits(&headers("~limit-tokens 900, ~limit-project-tokens 600, ~remaining-project-tokens 550"));
        assert_eq!((signals.tpm.map(u64::from), signals.tokens_counted), (Some(600), Some(50)));
    }

    #[test]
    fn a_wait_is_read_in_each_form() {
        for (lines, ms) in [
            ("retry-after-ms 250, retry-after 1", Some(250)),
            ("retry-after-ms 0, retry-after 1", Some(1000)),
            ("retry-after 1.5", Some(1500)),
            ("retry-after -3", None),
            ("~remaining 5, ~reset 99999999999", None),
        ] {
            assert_eq!(retry_after(&headers(lines)), ms, "{lines}");
        }
        assert!(retry_after(&headers("~remaining 0, ~reset 99999999999")).is_some());
    }
}
