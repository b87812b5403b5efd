//! Archives that tar libraries refuse to write, built header by header.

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

    pub fn mode(self, mode: u32) -> Self {
        self.set(100, format!("{mode:07o}"))
    }

    pub fn owner(self, uid: u32, gid: u32) -> Self {
        self.set(108, format!("{uid:07o}")).set(116, format!("{gid:07o}"))
    }

    pub fn time(self, seconds: i64) -> Self {
        self.base_256(136, 12, seconds)
    }

    pub fn device(self, major: u32, minor: u32) -> Self {
        self.set(329, format!("{major:07o}")).set(337, format!("{minor:07o}"))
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

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.empty(Header::new(name, b'2').link(target).mode(0o777))
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.empty(Header::new(name, b'1').link(target))
    }

    /// These go on the next entry.
    pub fn xattrs(self, xattrs: &[(&str, &[u8])]) -> Self {
        let keys = Vec::from_iter(xattrs.iter().map(|(key, _)| format!("SCHILY.xattr.{key}")));
        self.pax(&Vec::from_iter(keys.iter().zip(xattrs).map(|(key, (_, value))| (&**key, *value))))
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
