//! Small tools that any module may use. None of them knows about images.

pub mod aws;
pub mod backlog;
pub mod clock;
pub mod fault;
pub mod flight;
pub mod lru;
pub mod net;
pub mod tasks;
pub mod turns;
pub mod version;
