use super::{
    Unindexable,
    gzip::GzipSpans,
    plain::PlainSpans,
    ztoc::{Table, Ztoc},
};

const MAGIC: usize = 4;

/// Builds one layer's zTOC in one pass. Like containerd, it goes by the layer's first bytes and not by
/// its media type.
pub struct Builder {
    span_size: u64,
    format: Format,
    table: Table,
}

enum Format {
    Unknown(Vec<u8>),
    Gzip(GzipSpans),
    Plain(PlainSpans),
}

impl Builder {
    pub fn new(span_size: u64) -> Self {
        Self { span_size, format: Format::Unknown(Vec::new()), table: Table::new() }
    }

    pub fn push(&mut self, input: &[u8]) -> Result<(), Unindexable> {
        let head = match &mut self.format {
            Format::Gzip(spans) => return spans.push(input, &mut self.table),
            Format::Plain(spans) => return spans.push(input, &mut self.table),
            Format::Unknown(head) => head,
        };
        let (first, rest) = input.split_at(input.len().min(MAGIC - head.len()));
        head.extend(first);
        let Ok(magic) = <[u8; MAGIC]>::try_from(&head[..]) else { return Ok(()) };
        self.format = match magic {
            [0x1f, 0x8b, 8, _] => Format::Gzip(GzipSpans::new(self.span_size)),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => return Err(Unindexable::Zstd),
            _ => Format::Plain(PlainSpans::new(self.span_size)),
        };
        self.push(&magic)?;
        self.push(rest)
    }

    pub fn finish(self) -> Result<Ztoc, Unindexable> {
        let spans = match self.format {
            Format::Gzip(spans) => spans.finish()?,
            Format::Plain(spans) => spans.finish(&self.table)?,
            Format::Unknown(head) if head.is_empty() => return Err(Unindexable::Empty),
            Format::Unknown(_) => return Err(Unindexable::Tar { offset: 0, cause: "it ends inside a header" }),
        };
        self.table.finish(spans)
    }
}

#[cfg(test)]
mod tests;
