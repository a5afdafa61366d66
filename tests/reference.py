"""The models' equations on dense float64 matrices. It shares no code with the product."""

import torch
import torch.nn.functional as F


def light_gcn(edges, left, right, layers, normalize, coefficients=(1, 1, 1)):
    weights = edges / (edges.sum(1, keepdim=True).clamp(min=1) * edges.sum(0, keepdim=True).clamp(min=1)).sqrt()
    left_sum, right_sum = left, right
    for coefficient in coefficients[:layers]:
        left, right = weights @ right, weights.T @ left
        left_sum = left_sum + coefficient * (F.normalize(left) if normalize else left)
        right_sum = right_sum + coefficient * (F.normalize(right) if normalize else right)
    return left_sum, right_sum


def views(graphs, users, bundles, items, layers, normalize, is_derived=False):
    """Users and bundles in the bundle view, then in the item view."""
    users_b, bundles_b = light_gcn(graphs["user_bundle"], users, bundles, layers, normalize)
    users_i, items_i = light_gcn(graphs["user_item"], users, items, layers, normalize)
    contents = graphs["bundle_item"]
    means = contents / contents.sum(1, keepdim=True).clamp(min=1)
    if is_derived:
        return users_b, bundles_b, *light_gcn(graphs["user_bundle"], users, means @ items, layers, normalize)
    return users_b, bundles_b, users_i, means @ items_i


def hardest(graphs, score, user, negative, shared, count):
    """Each pair's own negative, or a higher-scoring one among its turn of the shared ones that the user lacks."""
    chosen = []
    for nth, (one, own) in enumerate(zip(user, negative, strict=True)):
        turn = [shared[(nth * (count - 1) + at) % len(shared)] for at in range(count - 1)]
        chosen.append(max([own, *(b for b in turn if not graphs["user_bundle"][one, b])], key=lambda b: score[one, b]))
    return torch.stack(chosen)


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


def multicbr_fused(graphs, users, bundles, items, layers, normalize, view_weights):
    """Users and bundles. The layers' coefficients are those of the authors' Youshu settings."""

    def propagate(relation, left, right, first, *others):
        coefficients = [other / first for other in (*others, others[-1])]
        return light_gcn(graphs[relation], left, right, layers, normalize, coefficients)

    def mean(relation, rows):
        return graphs[relation] @ rows / graphs[relation].sum(1, keepdim=True).clamp(min=1)

    users_ub, bundles_ub = propagate("user_bundle", users, bundles, 0.7, 0.2, 0.1)
    users_ui, items_ui = propagate("user_item", users, items, 0.6, 0.2, 0.2)
    bundles_bi, items_bi = propagate("bundle_item", bundles, items, 0.6, 0.1, 0.3)
    ub, ui, bi = view_weights
    return (
        ub * users_ub + ui * users_ui + bi * mean("user_item", items_bi),
        ub * bundles_ub + ui * mean("bundle_item", items_ui) + bi * bundles_bi,
    )


def multicbr_terms(users, bundles, user, positive, negative, temperature):
    score = users @ bundles.T
    terms = {"bpr": -torch.log(torch.sigmoid(score[user, positive] - score[user, negative])).mean()}
    for kind, rows in (("user", users[user.unique()]), ("bundle", bundles[positive.unique()])):
        matrix = torch.exp(unit(rows) @ unit(rows).T / temperature)
        terms[f"contrast_{kind}"] = -torch.log(matrix.diag() / matrix.sum(1)).mean()
    return terms
