//! Renders a run's templates so that none holds up the leader. One that is not surely quick goes to another thread. If
//! it is not back in a moment, its run waits for it and the leader goes on.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::ids::RunKey;
use fanfold_engine::{Renderer, Scope, ScopeId};
use fanfold_language::data::{self, Value};
use fanfold_language::template::Template;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

/// How long the leader waits for one template, and how long it spends on all of a run's in one turn.
const WAIT: Duration = Duration::from_millis(10);
const TIME_PER_TURN: Duration = Duration::from_millis(30);

/// How many slow templates this process is rendering. Together they use one core.
static SLOW: AtomicU32 = AtomicU32::new(0);

type Rendered = Result<Value, Failure>;
/// The addresses of a template and of a scope.
type Key = (usize, usize);

pub struct Templates {
    run: RunKey,
    /// Told when a slow template has been rendered.
    rendered: UnboundedSender<RunKey>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    awaited: Option<Job>,
    /// The slow results. They are kept while their scopes last, since an action is rendered for each attempt.
    kept: FxHashMap<Key, (ScopeId, Rendered)>,
    /// The templates that were slow the last time, which are not waited for.
    known_slow: FxHashSet<usize>,
    spent_this_turn: Duration,
}

/// Dropping it stops its template.
struct Job {
    key: Key,
    scope: ScopeId,
    /// With how long it took.
    result: mpsc::Receiver<(Rendered, Duration)>,
    flags: Arc<Flags>,
}

#[derive(Default)]
struct Flags {
    is_slow: AtomicBool,
    is_unwanted: AtomicBool,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.flags.is_unwanted.store(true, Ordering::Relaxed);
        SLOW.fetch_sub(self.flags.is_slow.load(Ordering::SeqCst).into(), Ordering::Relaxed);
    }
}

impl Templates {
    pub fn new(run: RunKey, rendered: UnboundedSender<RunKey>) -> Self {
        Self { run, rendered, state: Mutex::default() }
    }

    fn start(&self, template: &Arc<Template>, scope: &Scope) -> Job {
        let (sender, result) = mpsc::channel();
        let job = Job { key: key_of(template, scope), scope: scope.id(), result, flags: Arc::default() };
        let (template, names, flags) = (template.clone(), scope.value(), job.flags.clone());
        let (run, rendered) = (self.run, self.rendered.clone());
        tokio::task::spawn_blocking(move || {
            let began = std::time::Instant::now();
            let result = template.render_watched(&names, sharing_a_core(flags.clone()));
            drop(names);
            let _else_it_is_unwanted = sender.send((result, began.elapsed()));
            if flags.is_slow.load(Ordering::SeqCst) {
                let _else_the_session_has_ended = rendered.send(run);
            }
        });
        job
    }
}

fn key_of(template: &Arc<Template>, scope: &Scope) -> Key {
    (Arc::as_ptr(template).addr(), scope.id().address())
}

/// Says whether a template is still wanted, after sleeping through the other slow templates' share of its time.
fn sharing_a_core(flags: Arc<Flags>) -> impl Fn() -> bool + Send + Sync {
    let working_since = Mutex::new(std::time::Instant::now());
    move || {
        let others = SLOW.load(Ordering::Relaxed).saturating_sub(1);
        if others > 0 && flags.is_slow.load(Ordering::Relaxed) && working_since.lock().elapsed() > WAIT {
            std::thread::sleep(WAIT * others);
            *working_since.lock() = std::time::Instant::now();
        }
        !flags.is_unwanted.load(Ordering::Relaxed)
    }
}

impl State {
    fn render(&mut self, templates: &Templates, template: &Arc<Template>, scope: &Scope) -> Option<Rendered> {
        if !self.kept.is_empty()
            && let Some((_, rendered)) = self.kept.get(&key_of(template, scope))
        {
            return Some(rendered.clone());
        }
        let has_time = self.spent_this_turn < TIME_PER_TURN;
        if let Some(value) = has_time.then(|| template.render_if_quick(&scope.value())).flatten() {
            return Some(Ok(value));
        }
        let job = templates.start(template, scope);
        if has_time
            && !self.known_slow.contains(&job.key.0)
            && let Ok((rendered, _)) = job.result.recv_timeout(WAIT)
        {
            return Some(rendered);
        }
        job.flags.is_slow.store(true, Ordering::SeqCst);
        SLOW.fetch_add(1, Ordering::Relaxed);
        // It may have ended just before it was marked, and then it has told nobody.
        let _else_the_session_has_ended = templates.rendered.send(templates.run);
        self.awaited = Some(job);
        None
    }
}

impl Renderer for Templates {
    fn render(&self, template: &Arc<Template>, scope: &Scope) -> Option<Rendered> {
        let mut state = self.state.lock();
        if state.awaited.is_some() {
            return None;
        }
        let began = Instant::now();
        let rendered = state.render(self, template, scope);
        state.spent_this_turn += began.elapsed();
        rendered
    }

    fn is_waiting(&self) -> bool {
        self.state.lock().awaited.is_some()
    }

    fn begin_turn(&self) {
        let state = &mut *self.state.lock();
        state.spent_this_turn = Duration::ZERO;
        let Some(job) = &state.awaited else { return };
        let rendered = match job.result.try_recv() {
            Ok((rendered, took)) => {
                let _changed =
                    if took > WAIT { state.known_slow.insert(job.key.0) } else { state.known_slow.remove(&job.key.0) };
                rendered
            }
            Err(mpsc::TryRecvError::Empty) => return,
            Err(mpsc::TryRecvError::Disconnected) => Err(Failure::new(Code::Template, "rendering it has panicked")),
        };
        state.kept.insert(job.key, (job.scope.clone(), rendered));
        state.awaited = None;
    }

    fn tidy(&self) -> usize {
        let kept = &mut self.state.lock().kept;
        kept.retain(|_, (scope, _)| !scope.has_ended());
        kept.values().map(|(_, rendered)| rendered.as_ref().map_or(0, data::bytes)).sum()
    }
}
