//! A signed URL, and the expiry that it states in its query.

use std::{collections::HashMap, sync::Arc};

use url::Url;

use crate::base::clock::Timestamp;

/// It has neither `Debug` nor `Display`, which keeps it out of logs.
#[derive(Clone)]
pub struct SignedUrl {
    text: Arc<str>,
    pub expiry: Option<Timestamp>,
}

impl SignedUrl {
    pub fn new(text: String) -> Self {
        Self { expiry: expiry_of(&text), text: text.into() }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

fn expiry_of(url: &str) -> Option<Timestamp> {
    let url = Url::parse(url).ok()?;
    let query: HashMap<_, _> = url.query_pairs().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
    let time = |name: &str| u64::try_from(query.get(name)?.parse::<jiff::Timestamp>().ok()?.as_second()).ok();
    let seconds = |name: &str| query.get(name)?.parse::<u64>().ok();
    // Version 4 signatures, of S3 and of Google Cloud Storage, state their beginning and their length.
    let signed = |by| time(&format!("x-{by}-date"))?.checked_add(seconds(&format!("x-{by}-expires"))?);
    // CloudFront and older signatures have `Expires`, and Azure has `se`.
    let expiry = signed("amz").or_else(|| signed("goog")).or_else(|| time("se")).or_else(|| {
        // A number too small to be a date is a length, whose beginning is unknown.
        seconds("expires").filter(|&seconds| seconds > 1_000_000_000)
    });
    expiry?.checked_mul(1000).map(Timestamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_expiry_is_read_in_the_form_of_each_kind_of_storage() {
        let read = |query| expiry_of(&format!("https://storage.test/blob?{query}")).map(|at| at.0 / 1000);
        for query in [
            "X-Amz-Date=20270101T000000Z&X-Amz-Expires=600&X-Amz-Signature=0",
            "X-Goog-Expires=60&X-Goog-Date=20270101T000900Z",
            "se=2027-01-01T00%3A10%3A00Z&sig=0",
            "Expires=1798762200&Signature=0",
        ] {
            assert_eq!(read(query), Some(1_798_762_200), "{query}");
        }
        for query in ["", "X-Amz-Expires=600", "expires=600", "se=soon", "Expires=18446744073709551615"] {
            assert_eq!(read(query), None, "{query}");
        }
    }
}
