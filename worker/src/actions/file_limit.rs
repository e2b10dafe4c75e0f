//! Each running item needs open files, and the usual limit of 1,024 is too low for a provider's calls alone.

use fanfold_common::action::QueueName;
use fanfold_common::records::Offer;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For the store, the broker, the output and the runtime.
const OWN_FILES: u64 = 64;

/// A call has a socket, and may leave another idle. A process has three pipes and a handle.
fn files_for_each(queue: &QueueName) -> u64 {
    match queue {
        QueueName::Sleep => 0,
        QueueName::Provider(_) | QueueName::Service(_) => 2,
        QueueName::Exec | QueueName::Handler(_) => 4,
    }
}

/// Raises the process's limit to what the offers need. Where the system allows less, the offers shrink to fit.
pub fn fit(offers: &mut [Offer]) {
    let needed: u64 = offers.iter().map(|offer| u64::from(offer.slots) * files_for_each(&offer.queue)).sum();
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let wanted = (needed + OWN_FILES).min(maximum.unwrap_or(u64::MAX));
    let is_raised = wanted > current && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok();
    let allowed = if is_raised { wanted } else { current }.saturating_sub(OWN_FILES);
    if allowed < needed {
        for offer in offers.iter_mut().filter(|offer| files_for_each(&offer.queue) > 0) {
            offer.slots = (u64::from(offer.slots) * allowed / needed).max(1) as u32;
        }
    }
}
