//! The product from outside: the real binary, real servers, and a witness that sees every call.

mod answers;
mod api;
mod bill;
mod blame;
mod cache;
mod chaos;
mod clocks;
mod clusters;
mod commands;
mod examples;
mod faults;
mod fixtures;
mod handlers;
mod harness;
mod intake;
mod isolation;
mod keeping;
mod language;
mod limits;
mod managed;
mod manual;
mod memory;
mod mistakes;
mod models;
mod monitoring;
mod outages;
mod records;
mod relay;
mod reuse;
mod scheduling;
mod security;
#[path = "../support/servers.rs"]
mod servers;
mod stores;
mod tables;
mod values;
mod witness;

/// Declares tests that run in local mode and on a fleet.
macro_rules! in_both_modes {
    ($(fn $name:ident($site:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn check($site: &mut Site) $body

            #[test]
            fn local() {
                check(&mut Site::local());
            }

            #[test]
            fn fleet() {
                check(&mut Site::fleet());
            }
        }
    )*};
}
use in_both_modes;
