//! Turns symbols into bytes, once the window before them is known.

use crate::soci::window::WINDOW;

const SYMBOLS: usize = 1 << 16;
/// The placeholder for the window's oldest byte.
const FIRST: usize = SYMBOLS - WINDOW;
/// Symbols are converted in runs of this length. A run without placeholders is narrowed to bytes without look-ups.
const RUN: usize = 32;

pub fn write_placeholders(window: &mut [u16]) {
    window.iter_mut().zip(FIRST..).for_each(|(symbol, placeholder)| *symbol = placeholder as u16);
}

/// The place in the window for which a symbol stands, unless it is a byte.
pub fn place_of(symbol: u16) -> Option<usize> {
    usize::from(symbol).checked_sub(FIRST)
}

/// A look-up table from each symbol to its byte.
pub struct Palette(Box<[u8; SYMBOLS]>);

impl Palette {
    pub fn new(window: &[u8]) -> Self {
        let mut bytes = Box::new([0; SYMBOLS]);
        bytes.iter_mut().zip(0..=u8::MAX).for_each(|(byte, itself)| *byte = itself);
        bytes[FIRST..].copy_from_slice(window);
        Self(bytes)
    }

    pub fn paint(&self, symbols: &[u16], bytes: &mut Vec<u8>) {
        let (runs, rest) = symbols.as_chunks::<RUN>();
        let look_up = |&symbol: &u16| self.0[usize::from(symbol)];
        for run in runs {
            if run.iter().fold(0, |all, symbol| all | symbol) < FIRST as u16 {
                bytes.extend(run.iter().map(|&symbol| symbol as u8));
            } else {
                bytes.extend(run.iter().map(look_up));
            }
        }
        bytes.extend(rest.iter().map(look_up));
    }
}
