//! Uploads, and signs URLs for, the objects that nodes fetch directly from the bucket.

use std::time::Duration;

use aws_sdk_s3::{
    presigning::PresigningConfig,
    types::{CompletedMultipartUpload, CompletedPart},
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};

use super::Bucket;
use crate::{base::aws, store::Error};

fn lost(status: u16) -> Error {
    Error::Bucket(format!("an upload gave status {status}"))
}

impl Bucket {
    pub async fn signed_url(&self, path: &str, lasts: Duration) -> Result<String, Error> {
        let config = PresigningConfig::expires_in(lasts).map_err(|error| Error::Bucket(aws::describe(&error)))?;
        let signed =
            self.client().await.get_object().bucket(&self.url.name).key(self.key(path)).presigned(config).await;
        Ok(signed.map_err(|error| Error::Bucket(aws::describe(&error)))?.uri().into())
    }

    /// Uploads up to 10,000 pieces, each but the last of 5 MiB or more. The object appears only if all of them arrive.
    pub async fn put_multipart<E: From<Error>>(
        &self,
        path: &str,
        pieces: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), E> {
        let (client, name, key) = (self.client().await, &self.url.name, self.key(path));
        let start = client.create_multipart_upload().bucket(name).key(&key);
        let start = start.set_server_side_encryption(self.encryption()).set_ssekms_key_id(self.kms_key.clone());
        let id = self
            .call("s3:PutObject", Some(0), start.send().boxed())
            .await?
            .map_err(lost)?
            .upload_id
            .unwrap_or_default();
        let uploaded = async {
            let (mut pieces, mut done, mut total) = (std::pin::pin!(pieces), Vec::new(), 0);
            while let Some(piece) = pieces.next().await.transpose()? {
                let (number, size) = (done.len() as i32 + 1, piece.len() as u64);
                let request =
                    client.upload_part().bucket(name).key(&key).upload_id(&id).part_number(number).body(piece.into());
                let sent = self
                    .call("s3:PutObject", Some(size), request.customize().disable_payload_signing().send().boxed())
                    .await?
                    .map_err(lost)?;
                done.push(CompletedPart::builder().part_number(number).set_e_tag(sent.e_tag).build());
                total += size;
            }
            let all = CompletedMultipartUpload::builder().set_parts(Some(done)).build();
            let finish = client.complete_multipart_upload().bucket(name).key(&key).upload_id(&id).multipart_upload(all);
            Ok(self.call("s3:PutObject", Some(total / 50), finish.send().boxed()).await?.map(drop).map_err(lost)?)
        };
        let uploaded = uploaded.await;
        if uploaded.is_err() {
            let _ = self
                .call(
                    "s3:AbortMultipartUpload",
                    Some(0),
                    client.abort_multipart_upload().bucket(name).key(&key).upload_id(&id).send().boxed(),
                )
                .await;
        }
        uploaded
    }
}
