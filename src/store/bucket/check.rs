//! Checks at startup that the bucket allows the calls that the proxy needs, and honours conditional writes.

use tracing::{error, info};

use super::{Bucket, Condition};
use crate::store::{Error, lease::nonce};

impl Bucket {
    /// Lists, writes, reads and deletes a test object, and logs what fails.
    pub async fn check(&self) {
        let path = format!("leases/_check-{}", nonce());
        let tried = async {
            self.list(&path).await?;
            self.put(&path, nonce().into_bytes(), Condition::Absent).await?;
            self.get(&path).await?;
            let overwritten = [
                self.put(&path, nonce().into_bytes(), Condition::Absent).await?,
                self.put(&path, nonce().into_bytes(), Condition::Unchanged("\"0123456789abcdef0123456789abcdef\""))
                    .await?,
            ];
            self.delete(&path).await?;
            Ok::<_, Error>(overwritten == [None, None])
        };
        match tried.await {
            Ok(true) => info!(bucket = %self.url, "the bucket works"),
            Ok(false) => {
                error!(bucket = %self.url, "the bucket ignores conditional writes, so replicas will repeat each other's work and may lose each other's changes")
            }
            Err(error) => {
                error!(bucket = %self.url, "{error}; until it works, no new index is announced")
            }
        }
    }
}
