//! Parses one 512-byte tar header in the V7, USTAR, GNU or STAR layout.

use std::ops::Range;

pub const BLOCK: usize = 512;
const CHECKSUM: Range<usize> = 148..156;
const BAD_NUMBER: &str = "a header holds a malformed number";

pub struct Header {
    pub flag: u8,
    pub name: Vec<u8>,
    pub link: Vec<u8>,
    pub size: i64,
    pub mode: i64,
    pub uid: i64,
    pub gid: i64,
    pub user: Vec<u8>,
    pub group: Vec<u8>,
    /// The modification time as seconds and nanoseconds. Both have the same sign.
    pub modified: (i64, i32),
    pub device: (i64, i64),
}

impl Header {
    pub fn parse(block: &[u8]) -> Result<Self, &'static str> {
        if !checksum_matches(block) {
            return Err("a header's checksum is wrong");
        }
        let number = |field: Range<usize>| number(&block[field]).ok_or(BAD_NUMBER);
        let mut header = Self {
            name: text(&block[..100]).to_vec(),
            mode: number(100..108)?,
            uid: number(108..116)?,
            gid: number(116..124)?,
            size: number(124..136)?,
            modified: (number(136..148)?, 0),
            flag: block[156],
            link: text(&block[157..257]).to_vec(),
            user: Vec::new(),
            group: Vec::new(),
            device: (0, 0),
        };
        if header.size < 0 {
            return Err("a size is negative");
        }
        let prefix = match (&block[257..263], &block[263..265], &block[508..]) {
            (b"ustar\0", _, b"tar\0") => {
                number(476..488).and(number(488..500))?;
                text(&block[345..476])
            }
            (b"ustar\0", ..) => text(&block[345..500]),
            (b"ustar ", b" \0", _) => {
                // Go before 1.8 wrote a name prefix where the GNU layout has two timestamps, and Go still accepts that.
                let are_times = [345, 357].iter().all(|&at| block[at] == 0 || number(at..at + 12).is_ok());
                Some(text(&block[345..500])).filter(|prefix| !are_times && prefix.is_ascii()).unwrap_or_default()
            }
            _ => return Ok(header),
        };
        header.user = text(&block[265..297]).to_vec();
        header.group = text(&block[297..329]).to_vec();
        header.device = (number(329..337)?, number(337..345)?);
        if !prefix.is_empty() {
            header.name = [prefix, b"/", &header.name].concat();
        }
        Ok(header)
    }
}

/// Returns the field's bytes up to the first NUL.
pub fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Accepts the sum of either unsigned or signed bytes, because old Sun archives use the signed sum.
fn checksum_matches(block: &[u8]) -> bool {
    let bytes = || block[..CHECKSUM.start].iter().chain(b"        ").chain(&block[CHECKSUM.end..]);
    octal(&block[CHECKSUM]).is_some_and(|stated| {
        stated == bytes().map(|&byte| i64::from(byte)).sum::<i64>()
            || stated == bytes().map(|&byte| i64::from(byte as i8)).sum::<i64>()
    })
}

/// Parses a numeric field. It is octal, or base-256 two's complement if the top bit of its first byte is set.
fn number(field: &[u8]) -> Option<i64> {
    match field {
        [first, rest @ ..] if first & 0x80 != 0 => {
            let sign_extended = i128::from((first << 1) as i8 >> 1);
            rest.iter().fold(sign_extended, |sum, &byte| sum << 8 | i128::from(byte)).try_into().ok()
        }
        _ => octal(field),
    }
}

fn octal(field: &[u8]) -> Option<i64> {
    let is_content = |byte: &u8| !matches!(byte, b' ' | 0);
    let (Some(first), Some(last)) = (field.iter().position(is_content), field.iter().rposition(is_content)) else {
        return Some(0);
    };
    text(&field[first..=last])
        .iter()
        .try_fold(0, |sum, digit| matches!(digit, b'0'..=b'7').then(|| sum * 8 + i64::from(digit - b'0')))
}
