//! Parses sizes, durations, addresses and other values, which are written alike in a flag, a variable and the file.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::VariantArray;

/// Reads a value of the file through `FromStr`. Unlike `DeserializeFromStr`, it takes a number that has no quotes.
pub fn text_or_number<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(from: D) -> Result<T, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text.parse().map_err(de::Error::custom),
        toml::Value::Integer(number) => number.to_string().parse().map_err(de::Error::custom),
        other => Err(de::Error::custom(format!("expected text in quotes, found {}", other.type_str()))),
    }
}

/// Returns the variant that `text` names. strum's own parser would neither ignore spaces nor list the choices.
pub fn one_of<T: VariantArray + Copy + fmt::Display>(text: &str) -> Result<T, String> {
    let found = T::VARIANTS.iter().find(|word| word.to_string().eq_ignore_ascii_case(text.trim()));
    let listed = || Vec::from_iter(T::VARIANTS.iter().map(T::to_string)).join(", ");
    found.copied().ok_or_else(|| format!("{text:?} is not one of {}", listed()))
}

#[derive(Clone, Copy, Debug, PartialEq, DeserializeFromStr)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let all_interfaces = if text.starts_with(':') { "[::]" } else { "" };
        let found = format!("{all_interfaces}{text}").to_socket_addrs().ok();
        let address = found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        address.map(Self).ok_or_else(|| format!("{text:?} is not an address and port, such as 127.0.0.1:5000"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, DeserializeFromStr)]
pub struct Level(pub tracing::Level);

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse().map(Self).map_err(|_| format!("{text:?} is not one of error, warn, info and debug"))
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, DeserializeFromStr, SerializeDisplay, strum::Display, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, SerializeDisplay)]
pub struct Period(pub Duration);

impl Period {
    /// This limit is low enough that adding a period to a clock reading cannot overflow.
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub fn or_seconds(period: Option<Self>, seconds: u64) -> Duration {
        period.map_or(Duration::from_secs(seconds), |period| period.0)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", jiff::SignedDuration::try_from(self.0).map_err(|_| fmt::Error)?)
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        text_or_number(from)
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = if text.trim() == "0" { Ok(jiff::Span::new()) } else { text.trim().parse() };
        let duration = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()));
        let duration = duration.and_then(Duration::try_from).ok().filter(|&duration| duration <= Self::LONGEST);
        duration.map(Self).ok_or_else(|| format!("{text:?} is not a duration from 0 to 100 years, such as 30s or 7d"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, SerializeDisplay)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    /// Prints the exact size, whereas `ByteSize` would round it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1 << 30), ("GB", 1_000_000_000), ("MiB", 1 << 20), ("MB", 1_000_000), ("KiB", 1 << 10)];
        let (name, unit) = units.into_iter().find(|(_, unit)| self.0.is_multiple_of(*unit)).unwrap_or(("B", 1));
        write!(f, "{}{name}", self.0 / unit)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        text_or_number(from)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.trim().parse::<bytesize::ByteSize>();
        size.map(|size| Self(size.0)).map_err(|_| format!("{text:?} is not a size, such as 512MiB or 100GiB"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "Size")]
pub struct SpanSize(pub u64);

impl From<SpanSize> for Size {
    fn from(span: SpanSize) -> Self {
        Self(span.0)
    }
}

impl Default for SpanSize {
    fn default() -> Self {
        Self(4 << 20)
    }
}

impl SpanSize {
    /// Spans cannot be smaller, because each costs 32 KiB of zTOC, or larger, because a node holds one in memory.
    pub const RANGE: std::ops::RangeInclusive<u64> = 32 << 10..=1 << 30;
}

impl<'de> Deserialize<'de> for SpanSize {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        text_or_number(from)
    }
}

impl FromStr for SpanSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Size(size) if Self::RANGE.contains(&size) => Ok(Self(size)),
            _ => Err(format!("{text:?} is not a span size from 32KiB to 1GiB")),
        }
    }
}
