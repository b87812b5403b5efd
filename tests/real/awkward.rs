//! One layer with every kind of header that tar libraries write.

use rig::{Archive, Header, noise};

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
