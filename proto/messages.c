#include "proto/messages.h"

enum lane message_lane(const Pb__Message *message) {
    switch (message->body_case) {
    case PB__MESSAGE__BODY_ENCODE_BATCH:
    case PB__MESSAGE__BODY_CANCEL_BATCH:
    case PB__MESSAGE__BODY_ENCODED_TILE:
    case PB__MESSAGE__BODY_ENCODE_FAILED:
    case PB__MESSAGE__BODY_ROWS:
        return LANE_BULK;
    default:
        return LANE_CONTROL;
    }
}

const char *message_name(const Pb__Message *message) {
    return protobuf_c_message_descriptor_get_field(&pb__message__descriptor, message->body_case)
        ->name;
}

static bool may_send(const Pb__Message *message, struct party sender) {
    bool encoder = sender.role == PB__ROLE__ROLE_ENCODER;
    switch (message->body_case) {
    case PB__MESSAGE__BODY_DRAINING:
    case PB__MESSAGE__BODY_RESUMED:
    case PB__MESSAGE__BODY_LOAD:
        return !sender.is_router;
    case PB__MESSAGE__BODY_DRAIN:
    case PB__MESSAGE__BODY_HOLD:
        return sender.is_router;
    case PB__MESSAGE__BODY_ENCODE_BATCH:
    case PB__MESSAGE__BODY_CANCEL_BATCH:
        return sender.is_router && encoder;
    case PB__MESSAGE__BODY_ENCODED_TILE:
    case PB__MESSAGE__BODY_ENCODE_FAILED:
        return !sender.is_router && encoder;
    case PB__MESSAGE__BODY_SUBMIT:
    case PB__MESSAGE__BODY_CANCEL:
    case PB__MESSAGE__BODY_PAUSE:
    case PB__MESSAGE__BODY_ROWS:
    case PB__MESSAGE__BODY_VOCABULARY:
        return sender.is_router && !encoder;
    case PB__MESSAGE__BODY_WANT_ROWS:
    case PB__MESSAGE__BODY_STEP:
    case PB__MESSAGE__BODY_HOLDS:
        return !sender.is_router && !encoder;
    default:
        return true;
    }
}

static bool is_complete(const Pb__Message *message) {
    switch (message->body_case) {
    case PB__MESSAGE__BODY_SUBMIT:
        return message->submit->key && message->submit->sampling;
    case PB__MESSAGE__BODY_CANCEL:
        return message->cancel->key;
    case PB__MESSAGE__BODY_PAUSE:
        return message->pause->key;
    case PB__MESSAGE__BODY_WANT_ROWS:
        return message->want_rows->key;
    case PB__MESSAGE__BODY_ROWS:
        return message->rows->key;
    case PB__MESSAGE__BODY_STEP:
        for (size_t i = 0; i < message->step->n_outputs; i++)
            if (!message->step->outputs[i]->key)
                return false;
        return message->step->load;
    default:
        return true;
    }
}

enum status message_check(const Pb__Message *message, struct party sender, struct error *err) {
    if (!may_send(message, sender))
        return error_set(err, ST_INVALID, "a '%s' message came from the wrong kind of peer",
                         message_name(message));
    if (!is_complete(message))
        return error_set(err, ST_INVALID, "a '%s' message lacks its key, sampling or load",
                         message_name(message));
    return ST_OK;
}
