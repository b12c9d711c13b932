#include "tests/unit/proto/certificate.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

bool certificate_write(const char *path) {
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *cert = X509_new();
    X509_EXTENSION *name = X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "IP:127.0.0.1");
    BIO *file = BIO_new_file(path, "w");
    bool written = key && cert && name && file && X509_set_version(cert, X509_VERSION_3) &&
                   X509_gmtime_adj(X509_getm_notBefore(cert), -3600) &&
                   X509_gmtime_adj(X509_getm_notAfter(cert), 3600) && X509_set_pubkey(cert, key) &&
                   X509_add_ext(cert, name, -1) && X509_sign(cert, key, EVP_sha256()) &&
                   PEM_write_bio_X509(file, cert) &&
                   PEM_write_bio_PrivateKey(file, key, NULL, NULL, 0, NULL, NULL);
    BIO_free(file);
    X509_EXTENSION_free(name);
    X509_free(cert);
    EVP_PKEY_free(key);
    return written;
}
