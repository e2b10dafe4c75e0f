/// Chooses the cryptography behind every TLS connection. A program that embeds Fanfold may have chosen already.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with nothing more than a C compiler")]
pub fn install_provider() {
    let _already_chosen = rustls::crypto::ring::default_provider().install_default();
}
