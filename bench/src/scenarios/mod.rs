pub mod actions;
pub mod enrich;
pub mod language;
pub mod latency;
pub mod operations;
pub mod scale;
pub mod throughput;
