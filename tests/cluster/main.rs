//! The chart, the agent and a node's whole life, on a real Kubernetes whose nodes run systemd.
//! These tests need root and `tests/rig/install.sh`. Each has a cluster or a host of its own, and goes through its stages in order.
#![allow(clippy::unwrap_used)]

mod failures;
mod install;
mod platforms;
mod readme;
mod site;
mod upgrade;
