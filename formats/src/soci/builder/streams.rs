//! Generates test data: content from a seed, and gzip streams of it with blocks of a chosen type and size.

use flate2::{Compress, Compression, FlushCompress};
use rig::noise;

/// The compression levels at which zlib-rs writes each type of block, provided that the content is compressible.
pub const STORED: u32 = 0;
pub const FIXED: u32 = 1;
pub const DYNAMIC: u32 = 6;

/// Generates text-like data, with very uneven byte frequencies and with repeats of every length and distance.
pub fn text(seed: u64, size: usize) -> Vec<u8> {
    let mut text = vec![b' '];
    for &[kind, a, b, c] in noise(seed, 4 * size).as_chunks().0 {
        let distance = 1 + (usize::from(u16::from_le_bytes([a, b])) >> (1 + c % 15)) % text.len();
        match kind {
            _ if text.len() >= size => break,
            0..8 => text.push(a),
            8..200 => text.push(b'a' + (a % 16) * (b % 16) / 8),
            200..255 => (0..3 + c / 16).for_each(|_| text.push(text[text.len() - distance])),
            255 => (0..2 * usize::from(c)).for_each(|_| text.push(text[text.len() - distance])),
        }
    }
    text.truncate(size);
    text
}

/// Generates data like model weights: 16-bit floats with one random byte and an exponent that varies little.
pub fn weights(seed: u64, size: usize) -> Vec<u8> {
    noise(seed, size).chunks(2).flat_map(|pair| [pair[0], 0x3c + pair[1] % 4 + (pair[1] & 0x80)]).collect()
}

/// Compresses `content` into non-final blocks of `block` uncompressed bytes each. The result ends on a byte boundary.
/// Within it, some blocks end unaligned, and others end with a sync flush, as pigz's do.
pub fn blocks(content: &[u8], level: u32, block: usize) -> Vec<u8> {
    let mut deflate = Compress::new(Compression::new(level), false);
    let mut blocks = Vec::with_capacity(2 * content.len() + 32 * (content.len() / block + 2));
    for (index, piece) in content.chunks(block).enumerate() {
        let flush = if index % 3 == 2 { FlushCompress::Sync } else { FlushCompress::Partial };
        deflate.compress_vec(piece, &mut blocks, flush).unwrap();
    }
    deflate.compress_vec(&[], &mut blocks, FlushCompress::Sync).unwrap();
    blocks
}

/// Adds a header, an empty final block, and a trailer for `content`.
pub fn member(blocks: &[u8], content: &[u8]) -> Vec<u8> {
    let trailer = [crc_fast::crc32_iso_hdlc(content), content.len() as u32].map(u32::to_le_bytes).concat();
    [b"\x1f\x8b\x08\0\0\0\0\0\0\x03", blocks, b"\x03\0", &trailer].concat()
}

pub fn stream(content: &[u8], level: u32, block: usize) -> Vec<u8> {
    member(&blocks(content, level, block), content)
}

/// Returns a gzip member that cycles through all three block types.
pub fn mixed(content: &[u8]) -> Vec<u8> {
    let kinds = [(DYNAMIC, 900), (FIXED, 700), (DYNAMIC, 3000), (STORED, 500)].into_iter().cycle();
    let runs = content.chunks(7000).zip(kinds).flat_map(|(run, (level, block))| blocks(run, level, block));
    member(&runs.collect::<Vec<_>>(), content)
}

/// Builds a dynamic block that no encoder would write, from its code lengths and its content as (value, bit count)
/// fields. An empty stored block follows it, so that the result ends on a byte boundary.
pub fn odd_block(literals: &[u8], distances: &[u8], content: &[(u32, u32)]) -> Vec<u8> {
    let mut fields = vec![(0b100, 3), (literals.len() as u32 - 257, 5), (distances.len() as u32 - 1, 5), (15, 4)];
    // The code-length code has no repeat symbols, and uses four bits for each length.
    fields.extend([(0, 3); 3].into_iter().chain([(4, 3); 16]));
    fields.extend(literals.iter().chain(distances).map(|length| (u32::from(length.reverse_bits() >> 4), 4)));
    fields.extend(content.iter().chain(&[(0, 3)]));
    let bits: Vec<_> = fields.iter().flat_map(|&(value, bits)| (0..bits).map(move |bit| value >> bit & 1)).collect();
    let bytes = bits.chunks(8).map(|bits| bits.iter().rfold(0, |byte, &bit| byte << 1 | bit as u8));
    bytes.chain([0, 0, 0xff, 0xff]).collect()
}
