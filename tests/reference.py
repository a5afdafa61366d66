"""HCLBR's equations on dense float64 matrices. It shares no code with the product."""

import torch
import torch.nn.functional as F


def light_gcn(edges, left, right, layers, normalize):
    weights = edges / (edges.sum(1, keepdim=True).clamp(min=1) * edges.sum(0, keepdim=True).clamp(min=1)).sqrt()
    left_sum, right_sum = left, right
    for _ in range(layers):
        left, right = weights @ right, weights.T @ left
        left_sum = left_sum + (F.normalize(left) if normalize else left)
        right_sum = right_sum + (F.normalize(right) if normalize else right)
    return left_sum, right_sum


def views(graphs, users, bundles, items, layers, normalize):
    """Users and bundles in the bundle view, then in the item view."""
    users_b, bundles_b = light_gcn(graphs["user_bundle"], users, bundles, layers, normalize)
    users_i, items_i = light_gcn(graphs["user_item"], users, items, layers, normalize)
    contents = graphs["bundle_item"]
    return users_b, bundles_b, users_i, contents @ items_i / contents.sum(1, keepdim=True).clamp(min=1)


def scores(users_b, bundles_b, users_i, bundles_i):
    return users_b @ bundles_b.T + users_i @ bundles_i.T


def unit(vectors):
    """An empty bundle has no direction, and passes no gradient."""
    norms = vectors.norm(dim=1, keepdim=True)
    return torch.where(norms > 0, vectors / norms.clamp(min=1e-300), 0)


def loss_terms(graphs, vectors, user, positive, negative, shared, temperature):
    users_b, bundles_b, users_i, bundles_i = vectors
    score = scores(*vectors)
    terms = {"bpr": -torch.log(torch.sigmoid(score[user, positive] - score[user, negative])).mean()}

    def similarity(anchors, others):
        return torch.exp(unit(anchors) @ unit(others).T / temperature)

    for kind, nodes, in_bundle_view, in_item_view in (
        ("user", user.unique(), users_b, users_i),
        ("bundle", positive.unique(), bundles_b, bundles_i),
    ):
        for view, anchors, others in (("item", in_item_view, in_bundle_view), ("bundle", in_bundle_view, in_item_view)):
            matrix = similarity(anchors[nodes], others[nodes])
            terms[f"ucl_{kind}_{view}_view"] = -torch.log(matrix.diag() / matrix.sum(1)).mean()
    for view, anchors, others in (("item", users_i, bundles_b), ("bundle", users_b, bundles_i)):
        matrix = similarity(anchors, others)
        unchosen = (matrix * (1 - graphs["user_bundle"]))[user][:, shared].sum(1)
        terms[f"scl_{view}_view"] = -torch.log(matrix[user, positive] / (matrix[user, positive] + unchosen)).mean()
    return terms
