//! Archives that tar libraries refuse to write, built header by header.

use rig::noise;

#[derive(Clone)]
pub struct Header(pub [u8; 512]);

impl Header {
    /// USTAR, owned by root.
    pub fn new(name: impl AsRef<[u8]>, flag: u8) -> Self {
        let mode = if flag == b'5' { "0000755" } else { "0000644" };
        let header = Self([0; 512]).set(0, name).set(100, mode).set(136, "14567432100").set(156, [flag]);
        header.set(257, "ustar\x0000")
    }

    pub fn set(mut self, offset: usize, bytes: impl AsRef<[u8]>) -> Self {
        self.0[offset..][..bytes.as_ref().len()].copy_from_slice(bytes.as_ref());
        self
    }

    pub fn gnu(self) -> Self {
        self.set(257, "ustar  \0")
    }

    pub fn link(self, target: &str) -> Self {
        self.set(157, target)
    }

    pub fn base_256(self, offset: usize, width: usize, value: i64) -> Self {
        let mut field = i128::from(value).to_be_bytes()[16 - width..].to_vec();
        field[0] |= 0x80;
        self.set(offset, field)
    }

    pub fn block(self) -> [u8; 512] {
        let blank = self.set(148, "        ");
        let sum: u32 = blank.0.iter().map(|&byte| u32::from(byte)).sum();
        blank.set(148, format!("{sum:06o}\0 ")).0
    }
}

#[derive(Clone, Default)]
pub struct Archive(pub Vec<u8>);

impl Archive {
    /// Leaves the header's size as it is.
    pub fn raw(mut self, header: Header, data: &[u8]) -> Self {
        self.0.extend(header.block());
        self.0.extend(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn add(self, header: Header, data: impl AsRef<[u8]>) -> Self {
        self.raw(header.set(124, format!("{:011o}", data.as_ref().len())), data.as_ref())
    }

    pub fn file(self, name: impl AsRef<[u8]>, data: impl AsRef<[u8]>) -> Self {
        self.add(Header::new(name, b'0'), data)
    }

    pub fn empty(self, header: Header) -> Self {
        self.add(header, "")
    }

    pub fn folder(self, name: &str) -> Self {
        self.empty(Header::new(name, b'5'))
    }

    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let record = |(key, value): &(&str, &[u8])| {
            let rest = key.len() + value.len() + 3;
            let length = (rest..).find(|length| rest + length.to_string().len() == *length).expect("a length fits");
            [format!("{length} {key}=").as_bytes(), value, b"\n"].concat()
        };
        self.add(Header::new("pax", b'x'), records.iter().flat_map(record).collect::<Vec<_>>())
    }

    pub fn long(self, flag: u8, text: &str) -> Self {
        self.add(Header::new("././@LongLink", flag).gnu(), format!("{text}\0"))
    }

    pub fn end(self) -> Vec<u8> {
        [self.0, vec![0; 1024]].concat()
    }
}

/// Every awkward thing that a container can still be made of. It goes on top of a Debian base.
pub fn layer() -> Vec<u8> {
    let (long, longer) = (format!("odd/{}", "n".repeat(200)), format!("odd/{}", "é".repeat(120)));
    let capability = b"\x01\0\0\x02\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    Archive::default()
        .folder("odd/")
        .file("odd/noise", noise(1, 3 << 20))
        .file("odd/empty", "")
        .long(b'L', &long)
        .add(Header::new("cut short", b'0').gnu(), "a GNU long name")
        .pax(&[("path", longer.as_bytes()), ("mtime", b"1700000000.123456789"), ("uid", b"3000000")])
        .file("cut short", "a PAX name")
        .add(Header::new("prefixed", b'0').set(345, "odd"), "a USTAR prefix")
        .file(b"odd/latin-\xe9\xff", "not UTF-8")
        .file("odd/twice", "first")
        .file("odd/twice", "second, and longer")
        .pax(&[("SCHILY.xattr.security.capability", capability), ("SCHILY.xattr.user.binary", b"a\n\0\xff=b")])
        .add(Header::new("odd/capable", b'0').set(100, "0004755"), "xattrs")
        .empty(Header::new("odd/hard", b'1').link("odd/noise"))
        .long(b'K', &format!("/{long}"))
        .empty(Header::new("odd/soft", b'2').gnu().link("cut short").set(100, "0000777"))
        .empty(Header::new("odd/char", b'3').set(329, "0000001\x000000003"))
        .empty(Header::new("odd/block", b'4').set(329, "0000007\x000000310"))
        .empty(Header::new("odd/fifo", b'6'))
        .add(Header::new("odd/owned", b'0').gnu().base_256(108, 8, 70_000_000).base_256(116, 8, 9), "base 256")
        .folder("etc/")
        .file("etc/.wh.motd", "")
        .folder("etc/apt/")
        .file("etc/apt/.wh..wh..opq", "")
        .file("etc/apt/only", "the rest is hidden")
        .file("odd/last", noise(2, 1 << 20))
        .end()
}
