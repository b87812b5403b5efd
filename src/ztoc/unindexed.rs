//! The stored reason that a layer has no zTOC.

use serde::{Deserialize, Serialize};

use crate::soci::Unindexable;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredUnindexed")]
pub struct Unindexed {
    pub code: UnindexedCode,
    /// The text for operators, whose wording may change.
    pub reason: String,
}

/// The reasons that the proxy acts on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnindexedCode {
    Empty,
    /// The layer is compressed with zstd, and the builder made no gzip copies.
    NoCopier,
    /// The layer is compressed with zstd, and can have no gzip copy.
    Uncopyable,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum StoredUnindexed {
    Coded {
        code: UnindexedCode,
        reason: String,
    },
    /// Records from before the codes hold only their text.
    Worded(String),
}

impl From<StoredUnindexed> for Unindexed {
    fn from(stored: StoredUnindexed) -> Self {
        let reason = match stored {
            StoredUnindexed::Coded { code, reason } => return Self { code, reason },
            StoredUnindexed::Worded(reason) => reason,
        };
        let code = match &*reason {
            "it is empty" => UnindexedCode::Empty,
            "it is compressed with zstd, which SOCI cannot load lazily" => UnindexedCode::NoCopier,
            text if text.starts_with("its zstd stream ") || text.starts_with("its gzip copy ") => {
                UnindexedCode::Uncopyable
            }
            _ => UnindexedCode::Other,
        };
        Self { code, reason }
    }
}

impl From<Unindexable> for Unindexed {
    fn from(cause: Unindexable) -> Self {
        use Unindexable::{CopyTooLarge, Empty, Zstd, ZstdDictionary, ZstdFrame, ZstdWindow};
        let code = match cause {
            Empty => UnindexedCode::Empty,
            Zstd => UnindexedCode::NoCopier,
            ZstdFrame(_) | ZstdDictionary | ZstdWindow | CopyTooLarge => UnindexedCode::Uncopyable,
            _ => UnindexedCode::Other,
        };
        Self { code, reason: cause.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::{UnindexedCode::*, *};

    #[test]
    fn each_released_wording_reads_as_the_code_that_its_cause_has_now() {
        for (released, cause, code) in [
            ("it is empty", Unindexable::Empty, Empty),
            ("it is compressed with zstd, which SOCI cannot load lazily", Unindexable::Zstd, NoCopier),
            ("its zstd stream is damaged or cut short after byte 7", Unindexable::ZstdFrame(7), Uncopyable),
            ("its zstd stream needs a dictionary", Unindexable::ZstdDictionary, Uncopyable),
            ("its zstd stream needs a window of over 128 MiB", Unindexable::ZstdWindow, Uncopyable),
            (
                "its gzip copy would be over four times as large, so it is quicker to download as it is",
                Unindexable::CopyTooLarge,
                Uncopyable,
            ),
            ("its gzip stream is damaged near byte 7", Unindexable::Gzip(7), Other),
        ] {
            let stored = [json!(released), json!(Unindexed::from(cause))];
            assert_eq!(stored.map(|stored| from_value::<Unindexed>(stored).unwrap().code), [code; 2], "{released}");
        }
    }

    #[test]
    fn a_stored_code_counts_whatever_its_wording_and_an_unknown_one_is_read() {
        let read = |code| from_value::<Unindexed>(json!({ "code": code, "reason": "it is empty" })).unwrap().code;
        assert_eq!(["uncopyable", "of_a_later_version"].map(read), [Uncopyable, Other]);
    }
}
