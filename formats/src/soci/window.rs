//! The sliding window of a deflate stream: its most recent 32 KiB of output.

/// How far back a deflate match can reach.
pub const WINDOW: usize = 32 << 10;

/// The last [`WINDOW`] bytes of a stream's output. Positions before the start of the stream hold zeros.
pub struct Window(Vec<u8>);

impl Window {
    pub fn new() -> Self {
        Self(vec![0; WINDOW])
    }

    /// Old bytes are dropped a window at a time, so that many short pushes stay cheap.
    pub fn push(&mut self, output: &[u8]) {
        self.0.extend_from_slice(&output[output.len().saturating_sub(WINDOW)..]);
        if self.0.len() >= 2 * WINDOW {
            self.0.drain(..self.0.len() - WINDOW);
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[self.0.len() - WINDOW..]
    }
}
