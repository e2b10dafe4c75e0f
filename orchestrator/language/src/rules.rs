/// A stored run keeps the rules of its format wherever newer ones would refuse its workflow, or change an action that
/// has been paid for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rules {
    Format1,
    Current,
}
