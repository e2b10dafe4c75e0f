slotmap::new_key_type! {
    /// A step or an element in the planner's tree. An id is never reused, so one that outlives its node finds nothing.
    pub struct NodeId;
}
