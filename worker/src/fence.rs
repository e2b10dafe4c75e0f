//! The checks by which a worker keeps the promises. The simulation takes out each in turn, to show
//! that a promise depends on it.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fence {
    /// A message is refused unless its token is later than all that came before it.
    Order,
    /// A message is refused once its token has been handed back unseen.
    GivenUp,
    /// A message is refused once its leader has been replaced.
    Leader,
    /// A call to a model is made only once the store knows of it.
    Start,
    /// No more of a line's items run at once than its width.
    Width,
    /// A failure stops the lines of its run, and a refusal those of its queue.
    Failure,
    /// An item that has waited too long in a line is handed back.
    Wait,
}

#[cfg(feature = "simulation")]
thread_local! {
    pub static REMOVED: std::cell::Cell<Option<Fence>> = const { std::cell::Cell::new(None) };
}

impl Fence {
    #[cfg(feature = "simulation")]
    pub(crate) fn stands(self) -> bool {
        REMOVED.get() != Some(self)
    }

    #[cfg(not(feature = "simulation"))]
    pub(crate) fn stands(self) -> bool {
        true
    }
}
